"""A mask that already lies in memory, one byte an element."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gems_dropout.streams.mask import Mask, State
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import Layout, Space, Span, Walk, consecutive_walk, layout, locate, span, span_tile


class _Geometry(NamedTuple):
    vectors: Span
    place: Layout


@triton.jit
def _read(mask_ptr: tl.tensor, state: State, geometry: _Geometry) -> tl.tensor:
    index, valid = span_tile(geometry.vectors)
    return tl.load(mask_ptr + locate(index, geometry.place), valid)


class StoredPattern(NamedTuple):
    strides: Ints
    start: int = 0

    def walk(self, space: Space) -> Walk:
        place = layout(space.shape, self.strides, space.order, space.width)
        # Gathering single bytes takes longer, so a second vector shares the wait.
        vectors = span(space, space.count // space.width, space.width, per_thread=2 if place.straddles.value else 0)
        return consecutive_walk(space, _read, _Geometry(vectors, place))


def stored_mask(mask: torch.Tensor, shape: Ints) -> Mask:
    """`mask`, broadcast to `shape`."""
    return Mask(StoredPattern((mask if mask.shape == shape else mask.expand(shape)).stride()), State(), mask)
