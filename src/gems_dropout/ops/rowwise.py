"""What the launchers of the fused kernels share."""

import math
from typing import NamedTuple

import torch
import triton.language as tl

from gems_dropout.runtime.launch import ALIGNMENT
from gems_dropout.streams.mask import State
from gems_dropout.streams.portable import PortablePattern, inverse_keep, state_for
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.rows import row_layout
from gems_dropout.tiling.strides import Ints, extent

Optional = torch.Tensor | None


class RowMask(NamedTuple):
    """A portable mask over rows. Without a key, everything is kept."""

    key: Optional
    p: float
    pattern: PortablePattern

    def scalars(self) -> tuple[State, float]:
        """A kernel's `state` and `scale`."""
        return state_for(self.p), inverse_keep(self.p)


class Operands(NamedTuple):
    """All that a fused kernel's launch depends on."""

    shape: Ints
    itemsize: int
    device: torch.device
    pattern: PortablePattern
    strides: tuple[Ints | None, ...]

    @classmethod
    def of(cls, mask: RowMask, first: torch.Tensor, *others: Optional) -> "Operands":
        shape = first.shape
        if any(other is not None and other.shape != shape for other in others):
            raise RuntimeError(f"a fused kernel's tensors must all have the shape {tuple(shape)}")
        strides = (first.stride(), *[None if other is None else other.stride() for other in others])
        return cls(shape, first.element_size(), first.device, mask.pattern, strides)

    def index_type(self) -> tl.constexpr:
        extents = [extent(self.shape, strides) for strides in (self.pattern.strides, *self.strides) if strides]
        return index_type(math.prod(self.shape) + self.pattern.start + max(extents))

    def geometry(self) -> tuple:
        """The mask's positions, then each tensor's layout."""
        return self.pattern.row_positions(self.shape, ALIGNMENT // self.itemsize), *(
            row_layout(self.shape, each) for each in self.strides
        )


def packed(parameter: Optional, size: int) -> Optional:
    """A per-column or per-row tensor as the kernels read it."""
    if parameter is None:
        return None
    if parameter.numel() != size:
        raise RuntimeError(f"a fused kernel needs {size} values, but got a tensor of shape {tuple(parameter.shape)}")
    return parameter.contiguous()
