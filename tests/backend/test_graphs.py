"""CUDA graphs. The native replayer serves captured calls, and the Python one hands them to stock."""

import contextlib

import pytest
import torch

import gems_dropout
import reference
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.plan import Draft, Draw, spec_of
from gems_dropout.runtime.reasons import GRAPH_CAPTURE
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.targets import target
from gems_dropout.stock import probes
from gems_dropout.stock.table import OPS, Family
from helpers import (
    DEVICE,
    IS_NATIVE,
    assert_same,
    captured,
    graphed_callable,
    leaf,
    reasons,
    replays,
    rng_state,
    served,
    values,
    with_gradient,
)


def assert_captured_like_stock(program, name):
    expected = program(), rng_state()
    with gems_dropout.use_gems(min_elements=0):
        actual = program(), rng_state()
    assert_same(actual, expected)
    assert served(name) and reasons(name) == (set() if IS_NATIVE else {GRAPH_CAPTURE})
    return actual[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.family is not Family.READS_MASK])
def test_each_replay_draws_stocks_next_mask(name):
    def twice(input):
        for _ in range(2):
            results = getattr(torch, name)(*probes.example_arguments(OPS[name], input.clone(), 0.5))
            input = results[0] if isinstance(results, tuple) else results
        return input

    def program():
        input, grad = leaf(64, 64), values(64, 64, seed=1)
        graph = captured(lambda: with_gradient(twice, input, grad))
        return replays(*graph, seed=1), replays(*graph, seed=1), replays(*graph, seed=2**63 + 1)

    first, again, _ = assert_captured_like_stock(program, name)
    assert_same(first, again)
    assert len({tuple(output.flatten().tolist()) for output, _ in first}) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("recomputes", [False, True])
def test_graphed_callables_whose_backward_is_another_graph(recomputes):
    def function(input):
        with gems_dropout.recompute_outputs() if recomputes else contextlib.nullcontext():
            return torch.alpha_dropout(torch.dropout(input.softmax(-1), 0.5, True).sin(), 0.2, True)

    def program():
        graphed = [graphed_callable(function, leaf(64, 64)) for _ in range(2)]
        torch.manual_seed(1)
        steps = (with_gradient(lambda x: graphed[0](x) * graphed[1](x), leaf(64, 64)) for _ in range(3))
        return [[each.clone() for each in step] for step in steps]

    assert_captured_like_stock(program, "dropout")


@pytest.mark.parametrize("name", ["dropout", "feature_dropout"])
def test_a_captured_plan_reads_the_generator_once_and_backward_reads_its_copy(name):
    input, generator = leaf(6, 8, 3), torch.tensor([-5, 2**34], device=DEVICE)
    draft = Draft(target.own_chip(DEVICE), DEVICE, arguments=1, is_captured=True)
    plan = OPS[name].plan(draft, Serving(Revision.BLOCK_PER_VISIT, Keeps.DRAW), spec_of(0, input), 0.3, True)
    draw = Draw(seed=generator.data_ptr(), offset=8, offset_address=generator[1:].data_ptr())

    def run(input):
        (output,) = python_replayer.run(LoadedPlan(plan._replace(advance=0), DEVICE), [input], draw=draw)
        generator.zero_()
        return output

    gpu = reference.Gpu(2**64 - 5, 2**34 + 8)
    assert_same(
        with_gradient(run, input), with_gradient(lambda x: reference.stock_dropout(name, x, 0.3, gpu)[0], input)
    )
