"""Capturing leaves the user's own `torch.compile` as it was, and goes by none of its settings."""

import copy
import logging

import pytest
import torch
from torch import nn

import gems_dropout
from fusing import mlp, patterns_run, seeded
from helpers import values


def lengths(model):
    for length in (3, 4, 5):
        model(values(length, 8))


def test_its_counts_settings_and_the_parameters_stay(compiler):
    def state():
        utils = torch._dynamo.utils
        counts = copy.deepcopy((dict(utils.counters), dict(utils.compilation_time_metrics)))
        return (
            counts,
            len(utils.get_compilation_metrics()),
            torch._dynamo.config.get_config_copy(),
            vars(model[0].weight).copy(),
        )

    model = gems_dropout.fuse(seeded(mlp))
    before = state()
    lengths(model)
    assert state() == before and patterns_run(model)


def test_it_compiles_what_it_would_have_compiled(compiler):
    class Asks(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (0 if torch.compiler.is_compiling() else 1), None

    def graphs(model):
        found = []
        torch.compiler.reset()
        result, nothing = compiler(model, backend=lambda graph, inputs: found.append(graph) or graph)(values(3, 8))
        assert not result.any() and nothing is None
        return [[(node.op, node.target) for node in each.graph.nodes if node.op.startswith("call")] for each in found]

    model = seeded(Asks, *mlp())
    before = graphs(model)
    lengths(gems_dropout.fuse(model))
    assert graphs(model) == before and len(before) == 1 and model(values(3, 8))[0].any()


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.compiler.set_stance("fail_on_recompile"),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch._dynamo.config.patch(
            recompile_limit=1, fail_on_recompile_limit_hit=True, error_on_recompile=True
        ),
        lambda: torch._dynamo.config.patch(automatic_dynamic_shapes=False, specialize_float=True),
    ],
)
def test_its_stances_and_limits_are_not_ours(setting):
    model = gems_dropout.fuse(seeded(mlp))
    with setting():
        lengths(model)
    assert patterns_run(model)


def test_its_logs_hear_nothing():
    class Listener(logging.Handler):
        def emit(self, record):
            heard.append(record)

    heard, logger = [], logging.getLogger("torch._dynamo")
    torch._logging.set_logs(dynamo=logging.DEBUG)
    logger.addHandler(listener := Listener())
    try:
        lengths(model := gems_dropout.fuse(seeded(mlp)))
        logger.warning("afterwards")
    finally:
        logger.removeHandler(listener)
        torch._logging.set_logs()
    assert [each.msg for each in heard] == ["afterwards"] and patterns_run(model)
