"""Brings a fused op's operands, which may broadcast as in plain PyTorch, into the forms that the kernels take."""

import torch

from gems_dropout.ops.arguments import broadcasts

Optional = torch.Tensor | None


def is_per_column(parameter: Optional, input: torch.Tensor) -> bool:
    return parameter is None or parameter.shape == input.shape[-1:]


def widens(residual: Optional, input: torch.Tensor) -> bool:
    """Whether the sum has more elements than the input, or needs arithmetic in fp64 where the input does not."""
    if residual is None:
        return False
    return not broadcasts(residual, input) or (residual.dtype == torch.float64 and input.dtype != torch.float64)


def have_kernel_shapes(input: torch.Tensor, residual: Optional, bias: Optional) -> bool:
    is_like_input = residual is None or (residual.shape == input.shape and not widens(residual, input))
    return is_like_input and is_per_column(bias, input)


def fit_kernels(input: torch.Tensor, residual: Optional, *parameters: Optional) -> bool:
    """Whether the operands can be read as they lie."""
    are_readable = all(each is None or (is_per_column(each, input) and each.is_contiguous()) for each in parameters)
    return are_readable and have_kernel_shapes(input, residual, None)


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Unlike `to`, this leaves nothing in an exported program where the dtype is right already."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def expanded(residual: Optional, input: torch.Tensor) -> Optional:
    return residual if residual is None or residual.shape == input.shape else residual.expand(input.shape)


def with_bias(input: torch.Tensor, bias: Optional) -> tuple[torch.Tensor, Optional]:
    """The input and a bias for each column. Any other bias is added first, since its gradient is no column sum."""
    if bias is None or is_per_column(bias, input):
        return input, bias
    if bias.numel() == input.shape[-1] and bias.shape[-1:] == input.shape[-1:] and bias.dim() <= input.dim():
        return input, bias.flatten()
    return (input + bias).to(input.dtype), None
