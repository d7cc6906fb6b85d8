"""Runs a function eagerly and under `compiled=True`. The reference is stock on a GPU, and else the eager backend."""

import contextlib

import torch

import gems_dropout
from fusing import stock
from gems_dropout.compiled import fused_ops
from gems_dropout.runtime.declining import NOT_PLAIN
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


def assert_formula_stands_in(monkeypatch, launches, call, *, like=None):
    """For the forward kernel of the op that compiled code calls. `call` has leaves, and backward is the kernels'."""
    name, leaves = fused_ops.NAMES[type(call)], [each for each in call.flat() if getattr(each, "requires_grad", False)]
    mask = {"stream": "dropout", "probability": 0.7, "dtype": torch.float32, "like": like}

    def function(*leaves):
        return fused_ops.fused_call(name=name, fields=vars(call), **mask, shape=(*call.input.shape[:-1], -1))

    by_kernels, count = outcome(function, *leaves, context=contextlib.nullcontext), len(launches)
    launches.clear()
    monkeypatch.setattr(fused_ops._OPS[name].forward, "_planned", lambda *_: NOT_PLAIN)
    torch.testing.assert_close(
        outcome(function, *leaves, context=contextlib.nullcontext), by_kernels, rtol=1e-4, atol=1e-4
    )
    assert count and "dropout_bits_kernel" in launches
