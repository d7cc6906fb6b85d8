"""The stock stream: which Philox word stock PyTorch's GPU kernels give to each element.

docs/reproducibility.md defines it. Stock's threads take turns over the tensor, and each turn is a visit.
"""

import bisect
import enum
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from gems_dropout.runtime.device import Capacity
from gems_dropout.runtime.generator import drawing_capacity, reserve
from gems_dropout.streams import philox
from gems_dropout.streams.mask import Mask, State
from gems_dropout.tiling import vectors
from gems_dropout.tiling.indexing import Divisor, divide, divisor
from gems_dropout.tiling.strides import Ints, is_dense, memory_order, row_major
from gems_dropout.tiling.vectors import (
    Layout,
    Space,
    Span,
    Walk,
    consecutive_walk,
    lanes,
    layout,
    locate,
    repeated_items,
    route,
    span,
    span_items,
    span_tile,
)

STOCK_BLOCK_THREADS = 256
STOCK_VECTOR_BYTES = 16
MAX_NOISE_BYTES = 2**31  # Stock draws a larger noise tensor in several calls.


class Revision(enum.IntEnum):
    """The versions of stock's fused kernel. They differ for vectors of 2 and of 8 elements."""

    BLOCK_PER_VISIT = 0  # PyTorch 2.11: each visit starts a new Philox block
    PACKED = 1  # later: no word is skipped, and every word used is reserved


class _Visits(NamedTuple):
    threads: Span
    stride: int  # vectors from one visit to the next
    vectors: int
    visits: tl.constexpr
    width: tl.constexpr


@triton.jit
def _threads_and_visits(geometry: _Visits) -> tuple:
    thread, turn = repeated_items(geometry.threads, geometry.visits)
    return thread, tl.program_id(1).to(thread.dtype) * geometry.visits + turn


@triton.jit
def _visit_tile(geometry: _Visits) -> tuple:
    thread, visit = _threads_and_visits(geometry)
    index = visit * geometry.stride + thread
    return index[:, None], ((thread < geometry.threads.total) & (index < geometry.vectors))[:, None]


@triton.jit
def _block(state: State, number: tl.tensor, thread: tl.tensor) -> tuple:
    first = state.offset.to(tl.uint64) >> 2
    # Both are far below 2^32, and saying so saves work on their high words.
    number, thread = number.to(tl.uint32).to(tl.uint64), thread.to(tl.uint32).to(tl.uint64)
    return philox.block(state.seed.to(tl.uint64), first + number, thread)


@triton.jit
def _draw_vectors(unused_ptr: tl.tensor, state: State, geometry: _Visits) -> tl.tensor:
    """The vector pattern, 4 or 8 wide: a vector takes whole blocks of one thread."""
    BLOCKS: tl.constexpr = geometry.width // 4
    thread, visit = _threads_and_visits(geometry)
    words = _block(state, (visit[None, :] * BLOCKS + lanes(BLOCKS))[:, None, :], thread[None, None, :])
    return philox.along_vectors(words, (thread.shape[0], geometry.width)) < state.threshold.to(tl.uint32)


@triton.jit
def _draw_spread(unused_ptr: tl.tensor, state: State, geometry: _Visits) -> tl.tensor:
    """The spread pattern: a vector takes one word from each of its threads, and a block serves four visits."""
    thread = span_items(geometry.threads)[None, :] * geometry.width + lanes(geometry.width)
    return philox.across_vectors(_block(state, tl.program_id(1), thread)) < state.threshold.to(tl.uint32)


class _Elements(NamedTuple):
    vectors: Span
    positions: Layout
    threads: Divisor
    width: tl.constexpr
    words_per_visit: tl.constexpr
    paired: tl.constexpr


@triton.jit
def _draw_elements(unused_ptr: tl.tensor, state: State, geometry: _Elements) -> tl.tensor:
    """Any pattern in any order, at the price of a block for each position."""
    position = locate(span_tile(geometry.vectors)[0], geometry.positions)
    visit, thread = divide(position // geometry.width, geometry.threads)
    draw = visit * geometry.words_per_visit + (position & (geometry.width - 1))
    words = _block(state, draw >> 2, thread)
    if geometry.paired:
        bits = philox.pick(words, draw).to(tl.uint64) ^ (philox.pick(words, draw + 1).to(tl.uint64) << 21)
        keep = bits < state.threshold.to(tl.uint64)
    else:
        keep = philox.pick(words, draw) < state.threshold.to(tl.uint32)
    return keep


class StockPattern(NamedTuple):
    strides: Ints
    threads: int
    advance: int  # of the generator's offset
    width: int = 1  # elements per visit; 1 is the spread pattern
    words_per_visit: int = 1
    paired: bool = False  # two words make one 53-bit number
    start: int = 0

    def walk(self, space: Space) -> Walk:
        is_shared = any(size > 1 and not stride for size, stride in zip(space.shape, self.strides, strict=True))
        if is_shared or self.paired or self.width == 2 or not space.is_innermost(self.strides):
            return self._walk_elements(space)
        if self.width == 1:
            return self._walk_visits(space, _draw_spread, space.width, self.threads // space.width, visits=4)
        return self._walk_visits(space, _draw_vectors, self.width, self.threads, vectors.VECTORS_PER_THREAD)

    def _walk_visits(self, space: Space, draw: object, width: int, stride: int, visits: int) -> Walk:
        count = space.count // width
        threads = span(space, min(stride, count), width * visits, per_thread=1)
        geometry = _Visits(threads, stride, count, tl.constexpr(visits), tl.constexpr(width))
        grid = (threads.programs, triton.cdiv(count, stride * visits))
        return Walk(route(_visit_tile, draw, geometry), grid, memory_order(self.strides), width)

    def _walk_elements(self, space: Space) -> Walk:
        geometry = _Elements(
            span(space, space.count // space.width, space.width),
            layout(space.shape, self.strides, space.order, space.width),
            divisor(self.threads),
            *map(tl.constexpr, (self.width, self.words_per_visit, self.paired)),
        )
        return consecutive_walk(space, _draw_elements, geometry)


def thread_count(count: int, capacity: Capacity) -> int:
    resident = capacity.multiprocessors * (capacity.threads_per_multiprocessor // STOCK_BLOCK_THREADS)
    return STOCK_BLOCK_THREADS * min(triton.cdiv(count, STOCK_BLOCK_THREADS), resident)


def vector_width(input: torch.Tensor) -> int:
    """How many elements stock's fused kernel takes per visit."""
    if not (input.is_contiguous() or is_dense(input.shape, input.stride())):
        return 1
    size = input.element_size()
    return math.gcd(STOCK_VECTOR_BYTES // size, input.numel(), input.data_ptr() // size)


@functools.lru_cache(maxsize=1024)
def _fused_pattern(shape: Ints, strides: Ints, width: int, capacity: Capacity, revision: Revision) -> StockPattern:
    count = math.prod(shape)
    threads = thread_count(count, capacity)
    reserved = max(width, 4) if revision is Revision.PACKED else 4
    advance = reserved * triton.cdiv(count, reserved * threads)
    if width == 1:
        return StockPattern(row_major(shape), threads, advance)
    return StockPattern(strides, threads, advance, width, width if revision is Revision.PACKED else max(width, 4))


@functools.lru_cache(maxsize=1024)
def _noise_pattern(shape: Ints, strides: Ints, paired: bool, capacity: Capacity) -> StockPattern:
    count, words = math.prod(shape), 2 if paired else 1
    threads = thread_count(count, capacity)
    broadcast = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
    return StockPattern(broadcast, threads, 4 * triton.cdiv(count * words, 4 * threads), 1, words, paired)


@functools.lru_cache(maxsize=1024)
def _threshold(keep_probability: float, is_double: bool, paired: bool) -> int:
    """The first word that stock drops. Its uniform number never falls as the word grows."""
    if paired:
        return bisect.bisect_left(range(2**53), keep_probability, key=lambda bits: bits * 2.0**-53 + 2.0**-54)

    def uniform(word: int) -> float:
        return float(np.float32(float(np.float32(word)) * 2.0**-32 + 2.0**-33))

    limit = keep_probability if is_double else float(np.float32(keep_probability))
    return bisect.bisect_left(range(2**32), limit, key=uniform)


def draw_fused(
    input: torch.Tensor, keep_probability: float, revision: Revision, generator: torch.Generator | None = None
) -> Mask:
    """Advance the generator as `native_dropout` does on this input, and return its mask."""
    device = input.device
    pattern = _fused_pattern(input.shape, input.stride(), vector_width(input), drawing_capacity(device), revision)
    threshold = _threshold(keep_probability, input.dtype == torch.float64, False)
    return Mask(pattern, State(*reserve(device, pattern.advance, generator), threshold))


def draw_noise(input: torch.Tensor, shape: Ints, strides: Ints, keep_probability: float) -> Mask:
    """Advance the generator as `bernoulli_` does on a noise tensor for this input, and return its mask."""
    device, is_double = input.device, input.dtype == torch.float64
    pattern = _noise_pattern(shape, strides, is_double, drawing_capacity(device))
    return Mask(pattern, State(*reserve(device, pattern.advance), _threshold(keep_probability, is_double, is_double)))
