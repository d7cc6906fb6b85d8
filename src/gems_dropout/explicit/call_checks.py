"""Checks what the explicit functions take beside their operands, before anything is drawn or written."""

import numbers
from collections.abc import Sequence

import numpy as np
import torch

from gems_dropout.ops.common.checks import check_floating, check_writable, is_distributed
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.private import torch_private


def check_probability(p: object) -> None:
    if not isinstance(p, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"p must be a number, but got {type(p).__name__}")
    if not 0 <= p <= 1:  # type: ignore[operator]
        raise ValueError(f"p has to be between 0 and 1, but got {p}")


def module_probability(p: float) -> float:
    """Checked, and as Python's own float. Dynamo would take one of NumPy's for a tensor."""
    check_probability(p)
    return float(p) if isinstance(p, np.floating) else p


def either_probability(p: float, drop_prob: float | None) -> float:
    """Stochastic depth takes its probability by timm's name too."""
    if drop_prob is not None and p != 0:
        raise TypeError("pass p or drop_prob, not both")
    return p if drop_prob is None else drop_prob


def check_key(key: object, device: torch.device) -> None:
    if isinstance(key, torch.Tensor):
        if key.dtype != torch.int64 or is_distributed(key):
            raise TypeError(
                f"key must be an int or a local int64 tensor, but got a {type(key).__name__} of {key.dtype}"
            )
        if key.numel() != 1:
            raise ValueError(f"key must have one element, but has the shape {tuple(key.shape)}")
        if key.device.type != device.type or device.index not in (None, key.device.index):
            raise ValueError(f"key is on {key.device}, but the mask is needed on {device}")
    elif isinstance(key, bool) or not isinstance(key, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"key must be an int or a one-element int64 tensor, but got {type(key).__name__}")


def check_call(input: torch.Tensor, p: object, key: object, generator: object) -> None:
    check_floating("input", input)
    check_probability(p)
    if key is not None and generator is not None:
        raise ValueError("pass key or generator, not both")
    if key is not None:
        check_key(key, input.device)
    elif generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, but got {type(generator).__name__}")
        if generator.device.type != input.device.type:
            raise ValueError(f"generator is on {generator.device}, but input is on {input.device}")


def check_not_checkpointed() -> None:
    """For a draw from a private generator. Reentrant checkpointing shows only when it recomputes."""
    if in_checkpoint() or (torch_private.in_backward() and torch.is_grad_enabled()):
        raise RuntimeError(
            "checkpointing does not restore a private generator, so the recomputed mask would differ. "
            "Draw a key outside the checkpointed region and pass it as key="
        )


def check_shape(shape: object) -> None:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int | torch.SymInt) for size in shape):
        raise TypeError(f"shape must be a sequence of ints, but got {shape!r}")
    if any(size < 0 for size in shape):
        raise ValueError(f"shape must not have a negative size, but got {tuple(shape)}")


def check_inplace(input: torch.Tensor) -> None:
    if any(placement.is_partial() for placement in getattr(input, "placements", ())):
        raise ValueError("input has a partial placement, which cannot be reduced in place: pass inplace=False")
    if not torch.compiler.is_compiling():
        check_writable(input)


def checked_dims(rank: int, named: object) -> list[int]:
    """`shared_dims`, counted from the front."""
    dims = [named] if isinstance(named, int) else named
    if not isinstance(dims, Sequence) or not all(isinstance(dim, int) for dim in dims):
        raise TypeError(f"shared_dims must be a sequence of ints, but got {named!r}")
    if not all(-rank <= dim < rank for dim in dims):
        raise ValueError(f"shared_dims {tuple(dims)} is out of range for an input of {rank} dimensions")
    positive = [dim % rank for dim in dims]
    if len(set(positive)) < len(positive):
        raise ValueError(f"shared_dims {tuple(dims)} repeats a dimension")
    return positive
