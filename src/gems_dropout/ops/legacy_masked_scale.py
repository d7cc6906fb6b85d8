"""`aten::_masked_scale`, the backward of `_fused_dropout`."""

import torch

from gems_dropout.ops.masked import check_operands, scale_by_mask


def _masked_scale(input: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """`input * mask * scale`, for a uint8 mask."""
    check_operands("input", input, mask)
    if mask.dtype != torch.uint8:
        raise RuntimeError(f"mask should be torch.uint8 dtype, but got {mask.dtype}")
    return scale_by_mask(None, input, mask, float(scale))
