"""The explicit door's argument checks. All of them run before anything is drawn or written."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch

from gems_dropout.explicit.sharding import is_distributed
from gems_dropout.ops.activations import ACTIVATIONS
from gems_dropout.ops.arguments import check_writable
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.floats import FLOAT_TYPES

NORMS = ("layer", "rms")
# As transformers and others spell them. The empty name is the ops' word for none.
ACTIVATION_ALIASES = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
    "relu2": "squared_relu",
    "linear": "",
}


def check_probability(p: Any) -> None:
    if not isinstance(p, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"p must be a number, but got {type(p).__name__}")
    if not 0 <= p <= 1:  # type: ignore[operator]
        raise ValueError(f"p has to be between 0 and 1, but got {p}")


def either_probability(p: float, drop_prob: float | None) -> float:
    """Stochastic depth takes its probability by timm's name too."""
    if drop_prob is not None and p != 0:
        raise TypeError("pass p or drop_prob, not both")
    return p if drop_prob is None else drop_prob


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


def check_floating(name: str, tensor: Any) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} must be a floating-point tensor of 16, 32 or 64 bits, but got {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a strided tensor, not a sparse or nested one")


def check_key(key: Any, device: torch.device) -> None:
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


def check_call(input: Any, p: Any, key: Any, generator: Any) -> None:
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


def check_inplace(input: Any) -> None:
    if is_distributed(input) and any(placement.is_partial() for placement in input.placements):
        raise ValueError("input has a partial placement, which cannot be reduced in place: pass inplace=False")
    if not torch.compiler.is_compiling():
        check_writable(input)
        if torch_private.autograd_refuses_writing(input):
            raise RuntimeError(
                "input is a leaf Variable that requires grad, or a view that autograd cannot change in place: "
                "pass inplace=False"
            )


def shared_dims(shape: Sequence[int], named: Any, first: int | None) -> Sequence[int]:
    """The dimensions that the caller `named`, or all from `first` on, of which two leave samples and channels."""
    rank = len(shape)
    if first is not None:
        check_rank(shape, first if first == 2 else 0)
        return list(range(first, rank))
    dims = [named] if isinstance(named, int) else named
    if not isinstance(dims, Sequence) or not all(isinstance(dim, int) for dim in dims):
        raise TypeError(f"shared_dims must be a sequence of ints, but got {named!r}")
    if not all(-rank <= dim < rank for dim in dims):
        raise ValueError(f"shared_dims {tuple(dims)} is out of range for an input of {rank} dimensions")
    positive = [dim % rank for dim in dims]
    if len(set(positive)) < len(positive):
        raise ValueError(f"shared_dims {tuple(dims)} repeats a dimension")
    return positive


def check_rank(shape: Sequence[int], least: int) -> None:
    if len(shape) < least:
        raise ValueError(f"input needs at least {least} dimensions, but has the shape {tuple(shape)}")


def activation_named(name: Any) -> str:
    """The ops' word for it."""
    if name is None:
        return ""
    check_choice("activation", name, [*ACTIVATIONS, *ACTIVATION_ALIASES])
    return ACTIVATION_ALIASES.get(name, name)


def _check_operand(name: str, tensor: Any, input: Any, *, broadcasts: bool) -> None:
    if tensor is None:
        return
    check_floating(name, tensor)
    sizes = zip(reversed(tensor.shape), reversed(input.shape), strict=False)
    if broadcasts and not all(size == other or size == 1 or other == 1 for size, other in sizes):
        raise ValueError(
            f"{name} must have the shape {tuple(input.shape)} or broadcast with it, but has {tuple(tensor.shape)}"
        )
    if not broadcasts and tensor.shape != input.shape[-1:]:
        raise ValueError(f"{name} must have the shape {tuple(input.shape[-1:])}, but has {tuple(tensor.shape)}")
    _check_pairing(name, tensor, input)
    is_per_column = name != "residual" and tensor.shape == input.shape[-1:]
    if is_distributed(input) and not is_distributed(tensor) and not is_per_column:
        raise ValueError(f"input is a DTensor, so {name} must be one too")


def _check_pairing(name: str, tensor: Any, input: Any) -> None:
    # Only the residual has a say in the result's dtype.
    if name != "residual" and tensor.dtype == torch.float64 and input.dtype != torch.float64:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which does not go with input's {input.dtype}")
    if tensor.device != input.device:
        raise ValueError(f"{name} is on device {tensor.device}, but input is on {input.device}")
    if is_distributed(tensor) and (not is_distributed(input) or tensor.device_mesh != input.device_mesh):
        raise ValueError(f"{name} is a DTensor, so input must be one on the same mesh")


def check_linear(input: Any, weight: Any, bias: Any) -> None:
    check_rank(input.shape, 1)
    check_floating("weight", weight)
    if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(f"weight must have the shape (outputs, {input.shape[-1]}), but has {tuple(weight.shape)}")
    _check_pairing("weight", weight, input)
    if bias is not None:
        check_floating("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have the shape {tuple(weight.shape[:1])}, but has {tuple(bias.shape)}")
        _check_pairing("bias", bias, input)


def check_fused(input: Any, bias: Any, residual: Any, activation: Any) -> None:
    check_rank(input.shape, 1)
    _check_operand("bias", bias, input, broadcasts=True)
    _check_operand("residual", residual, input, broadcasts=True)
    activation_named(activation)


def check_norm(
    input: Any, residual: Any, weight: Any, bias: Any, input_bias: Any, *, norm: Any, eps: Any, out_dtype: Any
) -> None:
    check_rank(input.shape, 1)
    check_norm_settings(norm, eps, out_dtype)
    for name, tensor in (("residual", residual), ("input_bias", input_bias)):
        _check_operand(name, tensor, input, broadcasts=True)
        if tensor is not None and tensor.dim() > 0 and input.shape[-1] == 1 and tensor.shape[-1] != 1:
            raise ValueError(f"{name} of shape {tuple(tensor.shape)} would widen the rows that are normalised")
    _check_operand("weight", weight, input, broadcasts=False)
    _check_operand("bias", bias, input, broadcasts=False)


def check_shape(shape: Any) -> None:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int | torch.SymInt) for size in shape):
        raise TypeError(f"shape must be a sequence of ints, but got {shape!r}")
    if any(size < 0 for size in shape):
        raise ValueError(f"shape must not have a negative size, but got {tuple(shape)}")


def check_norm_settings(norm: Any, eps: float, out_dtype: Any) -> None:
    check_choice("norm", norm, NORMS)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but got {eps}")
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOAT_TYPES):
        raise TypeError(f"out_dtype must be a floating-point dtype of 16, 32 or 64 bits, but got {out_dtype}")
