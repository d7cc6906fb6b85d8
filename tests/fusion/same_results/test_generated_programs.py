"""`fuse` is tested as a compiler is: a generated module must do what it does unfused, in each of several steps.

GEMS_DROPOUT_PROGRAMS says how many there are, and GEMS_DROPOUT_SEED which. GEMS_DROPOUT_COMPILED_PROGRAMS says how
many more run with `inductor=True`.
"""

import collections
import contextlib
import os
import random
import sys
from typing import NamedTuple

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import gems_dropout
from fusing import module_from, seeded, stock, vision_library
from generated_forwards import programs
from helpers import DEVICE, ON_GPU, leaf, rng_state

pytestmark = pytest.mark.no_cover  # It would double the time, and the gate does without.
PROGRAMS, SEED = int(os.environ.get("GEMS_DROPOUT_PROGRAMS", "96")), int(os.environ.get("GEMS_DROPOUT_SEED", "0"))
COMPILED_PROGRAMS = int(os.environ.get("GEMS_DROPOUT_COMPILED_PROGRAMS", "12"))
KINDS = ("rows", "rows", "attention", "blocks")
BATCHES = ((), (3,), (3,), (5,), (2, 2))
ERRORS = (IndexError, NameError, RuntimeError)


def plainly(model, function, *inputs):
    return function(*inputs)


def under_hooks(model, function, *inputs):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return function(*inputs)


def checkpointed(model, function, *inputs):
    with set_checkpoint_early_stop(False):  # That raises, which a generated `finally` would get in the way of.
        return checkpoint(function, *inputs, use_reentrant=False)


def with_a_hook_in_forward_alone(model, function, *inputs):
    with model.dense.register_forward_hook(lambda *_: None):
        return checkpointed(model, function, *inputs)


def other_forward(model):
    type(model.child).forward = lambda self, x: self.drop(x).sin()


def index_out_of_range(model):
    model.reach.fill_(1 if ON_GPU else 9)  # A GPU would stop for good.


LATE_CHANGES = (
    *[lambda model: None] * 2,
    lambda model: setattr(model, "rate", 0.6),
    lambda model: setattr(model, "rate", 0.0),
    lambda model: model.dense.register_forward_hook(lambda module, inputs, output: output * 2),
    lambda model: model.dense.requires_grad_(False),
    lambda model: setattr(model, "norm", torch.nn.Tanh()) or setattr(model.norm, "weight", model.rms.weight),
    lambda model: model.drop.eval(),
    other_forward,
    index_out_of_range,
)
# What the program may write between the two passes.
LATE_WRITES = (
    *[lambda model, inputs, outputs: []] * 3,
    lambda model, inputs, outputs: inputs,
    lambda model, inputs, outputs: outputs,
    lambda model, inputs, outputs: [model.dense.bias, model.table],
    lambda model, inputs, outputs: [model.dense.weight],
)


class Step(NamedTuple):
    batch: tuple
    call: object
    change: object
    write: object
    has_tensor_hooks: bool


class Outcome(NamedTuple):
    events: list
    values: list
    generator: torch.Tensor
    gradients: list | None  # None if autograd refuses the program


def steps_from(choices):
    batch, call = (
        choices.choice(BATCHES),
        choices.choice([plainly] * 3 + [under_hooks, checkpointed, with_a_hook_in_forward_alone]),
    )
    return [
        Step(
            choices.choice(BATCHES) if at and choices.random() < 0.3 else batch,
            call,
            choices.choice(LATE_CHANGES if at else LATE_CHANGES[:1]),
            choices.choice(LATE_WRITES if call is plainly else LATE_WRITES[:1]),
            choices.random() < 0.3,
        )
        for at in range(2)
    ]


def run(model, step, autocast):
    inside = []

    def function(x, r):
        model.reset()
        given = x * 1, r * 1
        try:
            with torch.autocast(DEVICE.type, torch.float16, enabled=autocast):
                outputs = model(*given), model.kept
        except ERRORS as error:
            model.events.append(type(error))
            outputs = x * 1, model.kept
        inside.append((given, outputs))
        return tuple(each * 1 for each in outputs)

    step.change(model)
    inputs = [leaf(*step.batch, 4, 8, dtype=model.table.dtype, seed=seed) for seed in (0, 1)]
    torch.manual_seed(0)
    with stock():
        outputs = step.call(model, function, *inputs)
        events, gradients, seen = [*model.events, model.gain, model.drop.p, torch.is_grad_enabled()], None, {}
        for at, each in enumerate(inside[0][1] if step.has_tensor_hooks else ()):
            if each.grad_fn:
                each.register_hook(lambda grad, at=at: seen.update({at: grad}))
        loss = sum(each.float().sin().sum() if autocast else each.sin().sum() for each in outputs)
        with torch.no_grad():
            for each in step.write(model, *inside[0]):
                with contextlib.suppress(RuntimeError):
                    each.mul_(0.5)
        trained = [each for each in model.parameters() if each.requires_grad]
        with contextlib.suppress(RuntimeError):
            gradients = [*torch.autograd.grad(loss, [*inputs, *trained], materialize_grads=True)]
            gradients += [seen.get(at) for at in range(2)]
    return Outcome(events, outputs, rng_state(), gradients)


def assert_near(found, expected, tolerance):
    """By the norm of them all, since in 16 bits one ReLU may switch."""
    pairs = [(mine, theirs) for mine, theirs in zip(found, expected, strict=True) if theirs is not None]
    assert all((mine.dtype, mine.shape) == (theirs.dtype, theirs.shape) for mine, theirs in pairs)
    found, expected = (torch.cat([each.double().flatten() for each in side]) for side in zip(*pairs, strict=True))
    if expected.isfinite().all():
        assert (found - expected).norm() <= tolerance * (expected.norm() + 1)


def compare(text, kind, seed, folder, *, inductor):
    """The patterns that ran, and whether gradients were compared."""
    choices = random.Random(seed)
    steps, autocast, is_importable = steps_from(choices), choices.random() < 0.25, choices.random() < 0.5
    # No attention kernel takes fp64.
    dtype, tolerance = (
        (torch.float32, 5e-2 if autocast else 1e-4) if autocast or kind == "attention" else (torch.float64, 1e-7)
    )
    outcomes = []
    for name in ("unfused", "fused"):
        module = module_from(text, folder / f"generated_{name}.py")
        with pytest.MonkeyPatch.context() as patch:
            if is_importable:
                patch.setitem(sys.modules, module.__name__, module)
            model = seeded(module.Model).to(dtype)
            if outcomes:
                gems_dropout.fuse(model, skip_dropped=True, inductor=inductor)
            outcomes.append([run(model, step, autocast) for step in steps])
    for expected, found in zip(*outcomes, strict=True):
        assert found.events == expected.events and torch.equal(found.generator, expected.generator)
        assert_near(found.values, expected.values, tolerance)
        if expected.gradients:
            assert_near(found.gradients, expected.gradients, 4 * tolerance)
    patterns = {site.pattern or "" for site in gems_dropout.fusion_report(model) if site.fused_calls}
    return patterns, bool(outcomes[0][0].gradients)


def counts_of(count, share, kind, folder, *, inductor=False):
    vision_library("torchvision")
    counts = collections.Counter()

    @hypothesis.seed(SEED * len(KINDS) + share)
    @hypothesis.settings(max_examples=count // len(KINDS), database=None)
    @hypothesis.given(programs(kind), st.integers(0, 2**32))
    def check(text, seed):
        hypothesis.note(text[text.index("class Parent") :])
        patterns, has_gradients = compare(text, kind, f"{seed}{text}", folder, inductor=inductor)
        counts.update({"programs": 1, "ran a kernel": bool(patterns), "compared gradients": has_gradients})
        counts.update({"compiled": any("inductor" in each for each in patterns)})

    check()
    print(dict(counts))
    return counts


@pytest.mark.parametrize(("share", "kind"), [*enumerate(KINDS)])
def test_a_generated_module_does_what_it_does_unfused(tmp_path, share, kind):
    counts = counts_of(PROGRAMS, share, kind, tmp_path)
    # Another release of hypothesis draws other programs.
    assert (
        counts["ran a kernel"] > 0.15 * counts["programs"] and counts["compared gradients"] > 0.5 * counts["programs"]
    )


@pytest.mark.native
def test_a_generated_module_does_so_with_inductor_too(tmp_path, compiler):
    shares = [counts_of(COMPILED_PROGRAMS, *each, tmp_path, inductor=True) for each in enumerate(KINDS)]
    assert sum(each["compiled"] for each in shares)
