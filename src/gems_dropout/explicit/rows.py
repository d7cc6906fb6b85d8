"""What the fused ops share."""

from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit.keep_mask import either, keep_for
from gems_dropout.explicit.operands import Optional
from gems_dropout.rng.portable import inverse_keep
from gems_dropout.runtime.floats import arithmetic_type

# The arguments with which each fused op's schema ends. Without a key nothing is dropped.
MASK_SCHEMA = "Tensor? key, float p, SymInt[] strides, SymInt start"

Placement = tuple[float, Any, int]  # the last three of those


def packed(tensor: Optional) -> Optional:
    return None if tensor is None else tensor.contiguous()


def dropped(value: torch.Tensor, key: Optional, p: float, strides: Sequence[int], start: int) -> torch.Tensor:
    if key is None:
        return value
    return value * either(keep_for(value, key, p, strides, start), inverse_keep(p), 0.0, value.dtype)


def wide_sum(first: torch.Tensor, second: Optional = None) -> torch.Tensor:
    """In the arithmetic type."""
    first = first.to(arithmetic_type(first.dtype))
    return first if second is None else first + second.to(first.dtype)


def column_sums(value: torch.Tensor) -> torch.Tensor:
    return value.sum_to_size(value.shape[-1])


def empty_if(wanted: bool, like: torch.Tensor, dtype: torch.dtype, shape: Any = None) -> torch.Tensor:
    """A row-major result, or a placeholder with no elements, since an op cannot return None."""
    if wanted and shape is None:
        return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)
    return like.new_empty(shape if wanted else 0, dtype=dtype)
