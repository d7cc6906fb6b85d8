"""Writes stock's mask as a bit for each element, for a compiler to unpack inside its own kernels."""

import math

import torch

from gems_dropout.rng.mask import Mask, State
from gems_dropout.rng.stock_stream import StockPattern, noted_draw
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Ints, Launch, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.vectors import Route, Space

SPARE_BYTES = 2  # A compiler makes special cases of the sizes 0 and 1, and would compile again for them.


@triton.jit
def dropout_bits_kernel(output_ptr: tl.tensor, state: State, route: Route) -> None:
    """A byte for each vector of eight elements, with the first in its lowest bit."""
    index, valid = route.tile(route.geometry)
    bits = tl.where(route.keep(state, route.geometry), 1 << tl.arange(0, 8)[None, :], 0)
    tl.store(output_ptr + index, tl.sum(bits, 1, keep_dims=True).to(tl.uint8), valid)


@triton.jit
def dropout_draw_kernel(state: State) -> None:
    """Only notes the call's seed and offset."""
    noted_draw(state)


def byte_count(count: int) -> int:
    return count // 8 + SPARE_BYTES


def write_bits(draft: Draft, mask: Mask, shape: Ints, order: Ints) -> TensorSpec:
    """Bit `i` is that of the `i`-th element when the dimensions are taken in `order`. The last bits mean nothing."""
    assert isinstance(mask.pattern, StockPattern)
    count = math.prod(shape)
    bits = draft.empty(torch.uint8, (byte_count(count),), (1,))
    walk = mask.pattern.walk_bytes(Space(shape, order, 8, index_type(2 * count), draft.chip.interpreted, count))
    draft.launches.append(Launch(dropout_bits_kernel, walk.grid, (bits, mask.state, walk.route)))
    return bits


def write_draw(draft: Draft, mask: Mask) -> TensorSpec:
    """The seed and offset, from which `mask.again` gives the same mask."""
    noted = draft.empty(torch.int64, (2,), (1,))
    draft.launches.append(Launch(dropout_draw_kernel, (1, 1), (mask.state._replace(copy_ptr=noted),), warps=1))
    return noted
