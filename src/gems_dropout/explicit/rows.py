"""What the fused ops share."""

from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit.keep_mask import either, keep_for
from gems_dropout.ops.rowwise import Optional, RowMask
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.streams.portable import PortablePattern, inverse_keep

# The arguments with which each fused op's schema ends. Without a key nothing is dropped.
MASK_SCHEMA = "Tensor? key, float p, SymInt[] strides, SymInt start"


def row_mask(key: Optional, p: float, strides: Sequence[int], start: int) -> RowMask:
    return RowMask(key, p, PortablePattern(tuple(strides), start))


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
