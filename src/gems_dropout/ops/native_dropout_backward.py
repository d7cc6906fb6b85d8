"""`aten::native_dropout_backward`, which reads a stored mask."""

import torch

from gems_dropout.ops.masked import check_operands, scale_by_mask


def native_dropout_backward(grad_output: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """`grad_output * mask * scale`, for a bool mask."""
    check_operands("grad_output", grad_output, mask)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"Mask should be Bool Scalar Type, but got {mask.dtype}")
    return scale_by_mask(None, grad_output, mask, float(scale))
