"""Checks a fused op's operands, which may broadcast as in plain PyTorch, and brings them into the kernels' forms."""

from typing import Any

import torch

from gems_dropout.ops.common.checks import broadcast_together, broadcasts, check_floating, is_distributed
from gems_dropout.runtime.plan import TensorSpec


def check_pairing(name: str, tensor: Any, input: Any) -> None:
    # Only the residual has a say in the result's dtype.
    if name != "residual" and tensor.dtype == torch.float64 and input.dtype != torch.float64:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which does not go with input's {input.dtype}")
    if tensor.device != input.device:
        raise ValueError(f"{name} is on device {tensor.device}, but input is on {input.device}")
    if is_distributed(tensor) and (not is_distributed(input) or tensor.device_mesh != input.device_mesh):
        raise ValueError(f"{name} is a DTensor, so input must be one on the same mesh")


def check_operand(name: str, tensor: torch.Tensor | None, input: torch.Tensor, *, may_broadcast: bool) -> None:
    if tensor is None:
        return
    check_floating(name, tensor)
    if may_broadcast and not broadcast_together(tensor.shape, input.shape):
        raise ValueError(
            f"{name} must have the shape {tuple(input.shape)} or broadcast with it, but has {tuple(tensor.shape)}"
        )
    if not may_broadcast and not _is_per_column(tensor, input):
        raise ValueError(f"{name} must have the shape {tuple(input.shape[-1:])}, but has {tuple(tensor.shape)}")
    check_pairing(name, tensor, input)
    is_parameter = name != "residual" and _is_per_column(tensor, input)
    if is_distributed(input) and not is_distributed(tensor) and not is_parameter:
        raise ValueError(f"input is a DTensor, so {name} must be one too")


def sum_dtype(input: torch.Tensor | TensorSpec, residual: torch.Tensor | TensorSpec | None) -> torch.dtype:
    return input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)


def _is_per_column(parameter: torch.Tensor | None, input: torch.Tensor) -> bool:
    return parameter is None or parameter.shape == input.shape[-1:]


def widens(residual: torch.Tensor, input: torch.Tensor) -> bool:
    """Whether the sum has more elements than the input, or needs arithmetic in fp64 where the input does not."""
    return not broadcasts(residual.shape, input.shape) or (
        residual.dtype == torch.float64 and input.dtype != torch.float64
    )


def have_kernel_shapes(input: torch.Tensor, residual: torch.Tensor | None, bias: torch.Tensor | None) -> bool:
    is_like_input = residual is None or (residual.shape == input.shape and not widens(residual, input))
    return is_like_input and _is_per_column(bias, input)


def expanded(residual: torch.Tensor | None, input: torch.Tensor) -> torch.Tensor | None:
    return residual if residual is None or residual.shape == input.shape else residual.expand(input.shape)


def with_bias(input: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The input and a bias for each column. Any other bias is added first, since its gradient is no column sum."""
    if bias is None or _is_per_column(bias, input):
        return input, bias
    if bias.numel() == input.shape[-1] and bias.shape[-1:] == input.shape[-1:] and bias.dim() <= input.dim():
        return input, bias.flatten()
    return (input + bias).to(input.dtype), None
