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

from gems_dropout.rng import philox
from gems_dropout.rng.bit_words import Quartets, quartets
from gems_dropout.rng.mask import Mask, State, draw_of, drawing_state, read_word, write_once
from gems_dropout.runtime import reasons
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Chip, Draft, TensorSpec, Unsigned
from gems_dropout.tiling import vectors
from gems_dropout.tiling.indexing import Divisor, divide, divisor, offset_of
from gems_dropout.tiling.rows import RowLayout, group_starts, locate_rows, row_layout, row_runs
from gems_dropout.tiling.strides import Ints, cdiv, extent, is_dense, memory_order, row_major, unshared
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
PLAIN_BLOCKS = 2**22  # that plain operations draw at a time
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
def noted_draw(state: State) -> tuple:
    """The seed and offset, of which a copy is written if the state asks for one."""
    if state.source_ptr is not None:
        seed, offset = read_word(state.source_ptr), read_word(state.source_ptr + 1)
    else:
        seed, offset = draw_of(state)
    if state.copy_ptr is not None:
        write_once(state.copy_ptr, seed)
        write_once(state.copy_ptr + 1, offset)
    return seed, offset


@triton.jit
def _block_of(draw: tl.tuple, number: tl.tensor, thread: tl.tensor) -> tuple:
    seed, offset = draw
    # Both are far below 2^32, and saying so saves work on their high words.
    number, thread = number.to(tl.uint32).to(tl.uint64), thread.to(tl.uint32).to(tl.uint64)
    return philox.block(seed, (offset >> 2) + number, thread)


@triton.jit
def _block(state: State, number: tl.tensor, thread: tl.tensor) -> tuple:
    return _block_of(noted_draw(state), number, thread)


@triton.jit
def _draw_vectors(state: State, geometry: _Visits) -> tl.tensor:
    """The vector pattern, 4 or 8 wide: a vector takes whole blocks of one thread."""
    BLOCKS: tl.constexpr = geometry.width // 4
    thread, visit = _threads_and_visits(geometry)
    words = _block(state, (visit[None, :] * BLOCKS + lanes(BLOCKS))[:, None, :], thread[None, None, :])
    return philox.along_vectors(words, (thread.shape[0], geometry.width)) < state.threshold.to(tl.uint32)


@triton.jit
def _draw_pairs(state: State, geometry: _Visits) -> tl.tensor:
    """The vector pattern, 4 wide, in vectors of 8: each takes a block from two neighbouring threads."""
    pair, visit = _threads_and_visits(geometry)
    words = _block(state, visit[None, None, :], (pair[None, :] * 2 + lanes(2))[:, None, :])
    return philox.along_vectors(words, (pair.shape[0], 8)) < state.threshold.to(tl.uint32)


@triton.jit
def _draw_spread(state: State, geometry: _Visits) -> tl.tensor:
    """The spread pattern: a vector takes one word from each of its threads, and a block serves four visits."""
    thread = span_items(geometry.threads)[None, :] * geometry.width + lanes(geometry.width)
    return philox.across_vectors(_block(state, tl.program_id(1), thread)) < state.threshold.to(tl.uint32)


class _Turns(NamedTuple):
    threads: Divisor
    width: tl.constexpr
    words_per_visit: tl.constexpr
    paired: tl.constexpr


@triton.jit
def _keep_at(state: State, position: tl.tensor, turns: _Turns) -> tl.tensor:
    """Any pattern in any order, at the price of a block for each position."""
    visit, thread = divide(position // turns.width, turns.threads)
    draw = visit * turns.words_per_visit + (position & (turns.width - 1))
    words = _block(state, draw >> 2, thread)
    if turns.paired:
        bits = philox.pick(words, draw).to(tl.uint64) ^ (philox.pick(words, draw + 1).to(tl.uint64) << 21)
        keep = bits < state.threshold.to(tl.uint64)
    else:
        keep = philox.pick(words, draw) < state.threshold.to(tl.uint32)
    return keep


class _Elements(NamedTuple):
    vectors: Span
    positions: Layout
    turns: _Turns


@triton.jit
def _draw_elements(state: State, geometry: _Elements) -> tl.tensor:
    return _keep_at(state, locate(span_tile(geometry.vectors)[0], geometry.positions), geometry.turns)


class _RowPositions(NamedTuple):
    keep: tl.constexpr
    place: RowLayout
    turns: _Turns
    group: tl.constexpr  # how many neighbours a thread draws for


@triton.jit
def _keep_row_elements(state: State, tile: tl.tuple, positions: _RowPositions) -> tl.tensor:
    return _keep_at(state, locate_rows(tile, positions.place), positions.turns)


@triton.jit
def _keep_row_groups(state: State, tile: tl.tuple, positions: _RowPositions) -> tl.tensor:
    """The vector pattern, 4 or 8 wide. A group starts at a multiple of its size, so it lies within one visit."""
    BLOCKS: tl.constexpr = positions.turns.width // 4
    first = (offset_of(tile[0], positions.place.rows) + group_starts(tile, positions.group)) >> 2
    visit, thread = divide(first >> (BLOCKS - 1), positions.turns.threads)
    lane = lanes(positions.group // 4)[:, :, None]
    if positions.group < positions.turns.width:
        lane += (first & 1)[None, :, :]
    words = _block(state, visit[None, :, :] * BLOCKS + lane % BLOCKS, thread[None, :, :] + lane // BLOCKS)
    return philox.along_vectors(words, tile[3].shape) < state.threshold.to(tl.uint32)


@triton.jit
def _keep_quartet(state: State, draw: tl.tuple, number: tl.tensor, turns: _Turns) -> list:
    BLOCKS: tl.constexpr = turns.width // 4
    if BLOCKS:
        visit, thread = divide(number >> (BLOCKS - 1), turns.threads)
        words = _block_of(draw, visit * BLOCKS + (number & (BLOCKS - 1)), thread)
        kept = [word < state.threshold.to(tl.uint32) for word in words]
    else:
        kept = [_keep_at(state, 4 * number + at, turns) for at in (0, 1, 2, 3)]
    return kept


class StockPattern(NamedTuple):
    strides: Ints
    threads: int
    width: int = 1  # elements per visit; 1 is the spread pattern
    words_per_visit: int = 1
    paired: bool = False  # two words make one 53-bit number
    start: int = 0

    def walk(self, space: Space) -> Walk:
        is_shared = 0 in self.strides and unshared(space.shape, self.strides) != space.shape
        if is_shared or self.paired or self.width == 2 or not space.is_innermost(self.strides):
            return self._walk_elements(space)
        if self.width == 1:
            return self._walk_visits(space, _draw_spread, space.width, self.threads // space.width, visits=4)
        return self._walk_visits(space, _draw_vectors, self.width, self.threads, vectors.VECTORS_PER_THREAD)

    def walk_bytes(self, space: Space) -> Walk:
        """In the space's own order, by vectors of 8, of which the last may be short."""
        if space.numel % 8 or self.paired or self.width == 2 or not is_dense(space.shape, self.strides, space.order):
            return self._walk_elements(space._replace(numel=cdiv(space.numel, 8) * 8))
        draw = {1: _draw_spread, 4: _draw_pairs, 8: _draw_vectors}[self.width]
        return self._walk_visits(space, draw, 8, self.threads * self.width // 8, visits=4)

    def _walk_visits(self, space: Space, draw: object, width: int, stride: int, visits: int) -> Walk:
        count = space.numel // width
        threads = span(space, min(stride, count), width * visits, per_thread=1)
        geometry = _Visits(threads, stride, count, constant(visits), constant(width))
        grid = (threads.programs, cdiv(count, stride * visits))
        return Walk(route(_visit_tile, draw, geometry), grid, memory_order(self.strides), width)

    def _walk_elements(self, space: Space) -> Walk:
        geometry = _Elements(
            span(space, space.numel // space.width, space.width),
            layout(space.shape, self.strides, space.order, space.width),
            self._turns(),
        )
        return consecutive_walk(space, _draw_elements, geometry)

    def _turns(self) -> _Turns:
        return _Turns(divisor(self.threads), *map(constant, (self.width, self.words_per_visit, self.paired)))

    def row_positions(self, shape: Ints, vector: int) -> _RowPositions:
        group = math.gcd(max(vector, 4), shape[-1], *[run.stride for run in row_runs(shape, self.strides)])
        fills_blocks = self.width >= 4 and group >= 4 and self.strides[-1] == 1
        keep, group = (_keep_row_groups, group) if fills_blocks else (_keep_row_elements, 1)
        return _RowPositions(constant(keep), row_layout(shape, self.strides), self._turns(), constant(group))

    def bit_words(self, shape: Ints) -> Quartets:
        return quartets(shape, self.strides, self.start, draw_of=noted_draw, keep=_keep_quartet, details=self._turns())

    def reach(self, shape: Ints) -> int:
        return extent(shape, self.strides)

    def plain_keep(self, shape: Ints, threshold: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        """The mask from plain tensor operations, for when no kernel can draw it."""
        thread, first_block = torch.arange(self.threads, device=seed.device), (offset >> 2) & (2**62 - 1)
        blocks = cdiv(cdiv(math.prod(shape), self.width * self.threads) * self.words_per_visit, 8) * 2
        parts = []
        for numbers in torch.arange(blocks, device=seed.device).split(2 * cdiv(PLAIN_BLOCKS, 2 * self.threads)):
            words = philox.plain_blocks(seed, (first_block + numbers).expand(self.threads, -1), thread[:, None])
            visits = words.view(self.threads, -1, self.words_per_visit).transpose(0, 1)
            drawn = visits[..., 0] ^ (visits[..., 1] << 21) if self.paired else visits[..., : self.width]
            parts.append((drawn < threshold).flatten())
        return torch.cat(parts).as_strided(shape, self.strides)


def thread_count(count: int, chip: Chip) -> int:
    resident = chip.multiprocessors * (chip.threads_per_multiprocessor // STOCK_BLOCK_THREADS)
    return STOCK_BLOCK_THREADS * min(cdiv(count, STOCK_BLOCK_THREADS), resident)


def vector_width(input: TensorSpec) -> int:
    """How many elements stock's fused kernel takes per visit."""
    if not is_dense(input.shape, input.strides):
        return 1
    size = input.dtype.itemsize
    return math.gcd(STOCK_VECTOR_BYTES // size, input.numel, input.misalignment // size)


def uniform_of(word: int) -> float:
    """The fp32 number in (0, 1] that stock makes of a word."""
    return float(np.float32(float(np.float32(word)) * 2.0**-32 + 2.0**-33))


@functools.lru_cache(maxsize=1024)
def _threshold(keep_probability: float, is_double: bool, paired: bool) -> int:
    """The first word that stock drops. Its uniform number never falls as the word grows."""
    if paired:
        return bisect.bisect_left(range(2**53), keep_probability, key=lambda bits: bits * 2.0**-53 + 2.0**-54)
    limit = keep_probability if is_double else float(np.float32(keep_probability))
    return bisect.bisect_left(range(2**32), limit, key=uniform_of)


def drawn_mask(draft: Draft, pattern: object, threshold: int, advance: int, is_needed_again: bool) -> Mask:
    # A graph's backward may be another graph, with another offset, so the forward notes its own.
    copy = draft.empty(torch.int64, (2,), (1,)) if draft.is_captured and is_needed_again else None
    return Mask(pattern, drawing_state(draft, Unsigned(threshold), advance, copy), (copy,) if copy else ())


def draw_fused(
    draft: Draft, input: TensorSpec, keep_probability: float, revision: Revision, *, is_needed_again: bool = False
) -> Mask:
    """Make the plan advance the generator as `native_dropout` does on this input, and return its mask."""
    count, width, is_packed = input.numel, vector_width(input), revision is Revision.PACKED
    threads = thread_count(count, draft.chip)
    if width == 1:
        pattern = StockPattern(row_major(input.shape), threads)
    else:
        pattern = StockPattern(input.strides, threads, width, words_per_visit=width if is_packed else max(width, 4))
    reserved = max(width, 4) if is_packed else 4
    threshold = _threshold(keep_probability, input.dtype == torch.float64, False)
    return drawn_mask(draft, pattern, threshold, reserved * cdiv(count, reserved * threads), is_needed_again)


def draw_noise(
    draft: Draft, dtype: torch.dtype, shape: Ints, strides: Ints, keep_probability: float, *, is_needed_again: bool
) -> Mask:
    """Make the plan advance the generator as `bernoulli_` does on such a noise tensor, and return its mask."""
    count, paired = math.prod(shape), dtype == torch.float64
    if count * dtype.itemsize > MAX_NOISE_BYTES:
        raise Declined(reasons.HUGE_NOISE)
    threads, words = thread_count(count, draft.chip), 2 if paired else 1
    broadcast = tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])
    threshold, advance = _threshold(keep_probability, paired, paired), 4 * cdiv(count * words, 4 * threads)
    pattern = StockPattern(broadcast, threads, words_per_visit=words, paired=paired)
    return drawn_mask(draft, pattern, threshold, advance, is_needed_again)
