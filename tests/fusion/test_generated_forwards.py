"""`fuse` is tested as a compiler is: generated modules must do what their unfused twins do.

GEMS_DROPOUT_FORWARDS says how many there are. Half as many again write out attention, and as many as those have whole
blocks, which skip their dropped samples.
"""

import collections
import contextlib
import os
from typing import NamedTuple

import hypothesis
import pytest
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import gems_dropout
from fusing import module_from, seeded, stock, vision_library
from gems_dropout.fusion import saved_inputs
from gems_dropout.fusion.records import records
from generated_forwards import programs
from helpers import leaf, rng_state

FORWARDS = int(os.environ.get("GEMS_DROPOUT_FORWARDS", "160"))
SHARES = 4
KINDS = {"rows": SHARES, "attention": SHARES // 2, "blocks": SHARES // 2}


class Run(NamedTuple):
    events: list
    values: list
    generator: torch.Tensor
    gradients: list | None  # None if autograd refuses the program


def plainly(model, function, *inputs):
    return function(*inputs)


def under_hooks(model, function, *inputs):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return function(*inputs)


def checkpointed(model, function, *inputs):
    with set_checkpoint_early_stop(False):  # That raises, which a generated `finally` would get in the way of.
        return checkpoint(function, *inputs, use_reentrant=False)


def with_a_hook_in_forward_alone(model, function, *inputs):
    with model.dense.register_forward_hook(lambda *_: None), model.norm.register_forward_hook(lambda *_: None):
        return checkpointed(model, function, *inputs)


def run(model, call):
    def function(x, r):
        model.reset()
        try:
            return model(x * 1, r * 1) * 1, model.kept * 1
        except (IndexError, NameError, RuntimeError) as error:
            model.events.append(type(error))
            return x * 1, model.kept * 1

    inputs = [leaf(4, 8, dtype=model.table.dtype, seed=seed) for seed in (0, 1)]
    torch.manual_seed(0)
    with stock():
        outputs = call(model, function, *inputs)
        events, gradients = [*model.events, model.gain, model.drop.p], None
        with contextlib.suppress(RuntimeError) if call is plainly else contextlib.nullcontext():
            loss = sum(each.sin().sum() for each in outputs)
            gradients = torch.autograd.grad(loss, [*inputs, *model.parameters()], materialize_grads=True)
    return Run(events, outputs, rng_state(), gradients)


@pytest.mark.once
@pytest.mark.parametrize(("kind", "share"), [(kind, share) for kind, count in KINDS.items() for share in range(count)])
def test_a_generated_module_does_what_its_twin_does(tmp_path, monkeypatch, kind, share):
    vision_library("torchvision")
    counts = collections.Counter()
    dtype, tolerance = (
        (torch.float32, 1e-4) if kind == "attention" else (torch.float64, 1e-7)
    )  # No attention kernel takes fp64.
    monkeypatch.setattr(saved_inputs, "MAX_BYTES_ALWAYS_COPIED", 0)

    @hypothesis.seed(share)
    @hypothesis.settings(max_examples=FORWARDS // SHARES, database=None)
    @hypothesis.given(programs(kind))
    def check(program):
        call = [plainly, under_hooks, checkpointed, with_a_hook_in_forward_alone][counts["forwards"] % 4]
        counts["forwards"] += 1
        make = module_from(program, tmp_path / f"generated_{counts['forwards']}.py").Model
        hypothesis.note(program[program.index("class Parent") :])
        expected, fused = (
            run(seeded(make).to(dtype), plainly),
            gems_dropout.fuse(seeded(make).to(dtype), skip_dropped=True),
        )
        for _ in range(2):  # The second step saves no copies, and may skip.
            found = run(fused, call if expected.gradients else plainly)
            assert found.events == expected.events and torch.equal(found.generator, expected.generator)
            torch.testing.assert_close(found.values, expected.values, rtol=tolerance, atol=tolerance)
            if expected.gradients:
                torch.testing.assert_close(
                    found.gradients, expected.gradients, rtol=10 * tolerance, atol=10 * tolerance
                )
        counts["ran a kernel"] += id(fused) in records and records[id(fused)].kernels_run > 0
        counts["compared gradients"] += bool(expected.gradients)

    check()
    print(dict(counts))
    # On average they are 0.46 and 0.96, and another release of hypothesis draws other programs.
    assert (
        counts["ran a kernel"] > 0.25 * counts["forwards"] and counts["compared gradients"] > 0.75 * counts["forwards"]
    )
