"""The portable stream: position `i` is kept when word `i % 4` of `block(key, i // 4, 0)` reaches the threshold.

Users store keys, so this definition never changes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_dropout.rng import philox
from gems_dropout.rng.bit_words import Quartets, quartets
from gems_dropout.rng.keys import KeySource, key_of, key_state
from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Unsigned
from gems_dropout.tiling.indexing import Divisor, Steps, divide, divisor, offset_of, steps
from gems_dropout.tiling.rows import group_starts, row_runs
from gems_dropout.tiling.strides import Ints, Run, cdiv, extent, is_dense, runs_of, unshared
from gems_dropout.tiling.vectors import (
    Layout,
    Space,
    Span,
    Walk,
    consecutive_walk,
    lanes,
    layout,
    locate,
    locate_lanes,
    repeated_items,
    route,
    span,
    span_items,
    span_tile,
)


def threshold(p: float) -> int:
    """At p = 1 it is 2^32, which no word reaches."""
    return int(p * 2**32)


def inverse_keep(p: float) -> float:
    return 0.0 if p == 1 else 1 / (1 - p)


@triton.jit
def _keep_quartet(state: State, key: tl.tensor, number: tl.tensor, details: None) -> tuple:
    if number.dtype == tl.int32:
        number = number.to(tl.uint32)
    words = philox.block(key, number.to(tl.uint64), tl.full((), 0, tl.uint64))
    least = state.threshold.to(tl.uint32)
    return words[0] >= least, words[1] >= least, words[2] >= least, words[3] >= least


@triton.jit
def _kept(state: State, number: tl.tensor) -> tuple:
    """Whether each word of block `number` keeps its element."""
    return _keep_quartet(state, key_of(state), number, None)


@triton.jit
def _keep_at(state: State, position: tl.tensor) -> tl.tensor:
    """The mask at any positions, at the price of a block for each."""
    return philox.pick(_kept(state, position >> 2), position)


@triton.jit
def _keep_from(state: State, first: tl.tensor, SIZE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tensor:
    """The mask at `SIZE` positions from each of `first`, a matrix of positions that start blocks."""
    return philox.along_vectors(_kept(state, (first >> 2)[None, :, :] + lanes(SIZE // 4)[:, :, None]), SHAPE)


class _Groups(NamedTuple):
    vectors: Span
    groups: Span
    positions: Steps
    start: int
    size: tl.constexpr
    width: tl.constexpr


@triton.jit
def _draw_groups(state: State, geometry: _Groups) -> tl.tensor:
    """Memory runs along the mask: a group of neighbours takes whole blocks."""
    first = geometry.start + offset_of(span_items(geometry.groups)[None, :] * geometry.size, geometry.positions)
    return _keep_from(state, first, geometry.size, (geometry.vectors.block, geometry.width))


class _Across(NamedTuple):
    quartets: Span
    positions: Layout
    start: int
    gap: Divisor  # vectors between neighbours in the mask


@triton.jit
def _quartet_start(quartet: tl.tensor, geometry: _Across) -> tl.tensor:
    outer, inner = divide(quartet, geometry.gap)
    return outer * 4 * geometry.gap.value + inner


@triton.jit
def _quartet_tile(geometry: _Across) -> tuple:
    quartet, word = repeated_items(geometry.quartets, 4)
    index = _quartet_start(quartet, geometry) + word * geometry.gap.value
    return index[:, None], (quartet < geometry.quartets.total)[:, None]


@triton.jit
def _draw_across(state: State, geometry: _Across) -> tl.tensor:
    """Memory runs across the mask, as in channels-last: a quartet of vectors shares its elements' blocks."""
    first = _quartet_start(span_items(geometry.quartets)[None, :], geometry)
    position = geometry.start + locate_lanes(first, lanes(geometry.positions.width), geometry.positions)
    return philox.across_vectors(_kept(state, position >> 2))


class _AnyOrder(NamedTuple):
    vectors: Span
    positions: Layout
    start: int


@triton.jit
def _draw_elements(state: State, geometry: _AnyOrder) -> tl.tensor:
    return _keep_at(state, geometry.start + locate(span_tile(geometry.vectors)[0], geometry.positions))


class _RowStarts(NamedTuple):
    keep: tl.constexpr
    rows: Steps
    start: int
    group: tl.constexpr  # how many neighbours a thread draws for; 1 unless every row starts a block


@triton.jit
def _keep_rows(state: State, tile: tl.tuple, positions: _RowStarts) -> tl.tensor:
    first = positions.start + offset_of(tile[0], positions.rows) + group_starts(tile, positions.group)
    if positions.group > 1:
        keep = _keep_from(state, first, positions.group, tile[3].shape)
    else:
        keep = _keep_at(state, first)
    return keep


class PortablePattern(NamedTuple):
    """Element `index` has position `start + index . strides`. A shard is a pattern with its own start."""

    strides: Ints
    start: int = 0

    def fills_blocks(self, runs: Sequence[Run]) -> bool:
        """Whether one run steps through whole blocks, and the others only move from block to block."""
        along = [run for run in runs if run.stride % 4]
        if self.start % 4 or len(along) != 1 or along[0].stride != 1:
            return False
        return along[0].size % 4 == 0

    def row_positions(self, shape: Ints, vector: int) -> _RowStarts:
        runs = row_runs(shape, self.strides)
        aligned = self.start % 4 == 0 and all(run.stride % 4 == 0 for run in runs)
        group = max(math.gcd(vector, shape[-1]), 4) if aligned else 1
        return _RowStarts(constant(_keep_rows), steps(runs), self.start, constant(group))

    def bit_words(self, shape: Ints) -> Quartets:
        return quartets(shape, self.strides, self.start, draw_of=key_of, keep=_keep_quartet)

    def reach(self, shape: Ints) -> int:
        return self.start + extent(shape, self.strides)

    def walk(self, space: Space) -> Walk:
        runs = runs_of(space.shape, self.strides, space.order)
        if runs[0].stride == 1 and (self.fills_blocks(runs) or (len(runs) == 1 and self.start % 4 == 0)):
            return self._walk_groups(space, runs)
        if runs[0].stride and self.fills_blocks(runs):
            return self._walk_across(space, runs)
        vectors = span(space, space.numel // space.width, space.width)
        geometry = _AnyOrder(vectors, layout(space.shape, self.strides, space.order, space.width), self.start)
        return consecutive_walk(space, _draw_elements, geometry)

    def _walk_groups(self, space: Space, runs: Sequence[Run]) -> Walk:
        width = math.gcd(space.width, runs[0].size)
        size = max(width, 4)
        groups = span(space, cdiv(space.numel, size), size)
        vectors = Span(space.numel // width, constant(groups.block.value * size // width), space.index_type)
        geometry = _Groups(vectors, groups, steps(runs), self.start, *map(constant, (size, width)))
        return consecutive_walk(space._replace(width=width), _draw_groups, geometry)

    def _walk_across(self, space: Space, runs: Sequence[Run]) -> Walk:
        gap = math.prod(run.size for run in runs[: [run.stride for run in runs].index(1)])
        width = math.gcd(space.width, gap)
        fours = span(space, space.numel // (4 * width), 4 * width, per_thread=1)
        positions = layout(space.shape, self.strides, space.order, width)
        geometry = _Across(fours, positions, self.start, divisor(gap // width))
        return Walk(route(_quartet_tile, _draw_across, geometry), (fours.programs, 1), space.order, width)


def portable_mask(
    draft: Draft, pattern: PortablePattern, p: float, key: KeySource | None, *, is_needed_again: bool = False
) -> Mask:
    """Without a key, everything is kept."""
    if key is None:
        return Mask(pattern, State())
    # Kernels compare in 32 bits. At p = 1 the one word that then passes is scaled by 0.
    state, held = key_state(draft, Unsigned(min(threshold(p), 2**32 - 1)), key, is_needed_again)
    return Mask(pattern, state, (held,) if held else (), inverse_keep(p))


def plain_keep(shape: Ints, pattern: PortablePattern, p: float, key: torch.Tensor) -> torch.Tensor:
    """The mask from plain tensor operations, with size 1 along shared dimensions."""
    shape = unshared(shape, pattern.strides)
    first, skipped = divmod(pattern.start, 4)
    if is_dense(shape, pattern.strides):
        numbers = torch.arange(first, first + (skipped + math.prod(shape) + 3) // 4, device=key.device)
        keep = philox.plain_blocks(key, numbers) >= threshold(p)
        return keep.as_strided(shape, pattern.strides, skipped)
    position = torch.full((), pattern.start, device=key.device)
    for size, stride in zip(shape, pattern.strides, strict=True):
        position = position[..., None] + torch.arange(size, device=key.device) * stride
    words = philox.plain_blocks(key, position >> 2)
    return words.gather(-1, position[..., None] & 3)[..., 0] >= threshold(p)
