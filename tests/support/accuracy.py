"""Judges a fused op against fp64, with eager PyTorch's error in the same dtype as the yardstick."""

import torch

from helpers import assert_same, values


def results_of(function, tensors, dtype=None):
    """The outputs, then the gradients of all the tensors."""
    leaves = {name: each.detach().to(dtype or each.dtype).requires_grad_() for name, each in tensors.items()}
    outputs = function(**leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # bf16 values, so that every dtype gets the same gradient.
    grads = [values(*each.shape, dtype=torch.bfloat16, seed=20 + at).half().to(each) for at, each in enumerate(outputs)]
    originals = [each.clone() for each in (*leaves.values(), *grads)]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), grads)
    assert_same([*leaves.values(), *grads], originals)  # Nothing was overwritten.
    return dict(enumerate(outputs)) | dict(zip(leaves, gradients, strict=True))


def assert_accurate(fused, eager, tensors):
    ours, theirs, exact = (
        results_of(fused, tensors),
        results_of(eager, tensors),
        results_of(eager, tensors, torch.float64),
    )
    for name, truth in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (truth.shape, theirs[name].dtype), name
        if ours[name].dtype == torch.float64:
            torch.testing.assert_close(ours[name], truth, rtol=1e-11, atol=1e-11)
        else:
            error, yardstick = ((each[name] - truth).norm().item() for each in (ours, theirs))
            assert error <= 2 * yardstick, f"{name}: {error:.3g} against eager's {yardstick:.3g}"
