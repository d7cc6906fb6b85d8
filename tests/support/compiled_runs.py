"""Runs a function eagerly and under `compiled=True`. The reference is stock on a GPU, and else the eager backend."""

import contextlib

import torch

import gems_dropout
from fusing import stock
from helpers import assert_same, generator_at, rng_state, values


def outcome(function, *inputs, context, parameters=(), emulated=True):
    """The results, their gradients, and the generators' states."""
    torch.manual_seed(4)
    with generator_at(4) if emulated else contextlib.nullcontext() as generator:
        with context():
            outputs = function(*inputs)
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        leaves = [each for each in (*inputs, *parameters) if each.requires_grad]
        loss = sum((each * values(*each.shape, seed=at)).sum() for at, each in enumerate(outputs))
        grads = torch.autograd.grad(loss, leaves) if leaves else ()
        return outputs, grads, (rng_state(), generator and generator.get_offset())


def compiled_on():
    return gems_dropout.use_gems(compiled=True)


def assert_like_eager(function, *inputs, compiled=None, tolerance=1e-4, strides=True, **options):
    """Gives the number of calls that were served in compiled code, by op."""
    compiled = torch.compile(function, fullgraph=True) if compiled is None else compiled
    expected = outcome(function, *inputs, context=stock, **options)
    gems_dropout.reset_stats()
    actual = outcome(compiled, *inputs, context=compiled_on, **options)
    assert_same(actual[2], expected[2])
    torch.testing.assert_close(actual[:2], expected[:2], rtol=tolerance, atol=tolerance)
    assert not strides or [each.stride() for each in actual[0]] == [each.stride() for each in expected[0]]
    return {name: op.triton_calls for name, op in gems_dropout.stats().items() if op.triton_calls}
