"""A mask that already lies in memory, as bytes or as the noise that stock multiplies by."""

import math
from typing import NamedTuple

from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.tiling.batches import broadcast_to
from gems_dropout.tiling.indexing import Steps, offset_of, steps
from gems_dropout.tiling.rows import row_runs
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import Layout, Space, Span, Walk, consecutive_walk, layout, locate, span, span_tile


class _Geometry(NamedTuple):
    vectors: Span
    place: Layout


@triton.jit
def _read(state: State, geometry: _Geometry) -> tl.tensor:
    index, valid = span_tile(geometry.vectors)
    return tl.load(state.source_ptr + locate(index, geometry.place), valid)


class StoredPattern(NamedTuple):
    strides: Ints
    start: int = 0

    def walk(self, space: Space) -> Walk:
        place = layout(space.shape, self.strides, space.order, space.width)
        # Gathering single bytes takes longer, so a second vector shares the wait.
        vectors = span(space, space.numel // space.width, space.width, per_thread=2 if place.straddles.value else 0)
        return consecutive_walk(space, _read, _Geometry(vectors, place))


def stored_mask(mask: TensorSpec, shape: Ints) -> Mask:
    """`mask`, broadcast to `shape`."""
    return Mask(StoredPattern(broadcast_to(mask, shape).strides), State(source_ptr=mask))


class _SamplePositions(NamedTuple):
    rows: int
    samples: Steps
    keep: tl.constexpr


@triton.jit
def _keep_samples(state: State, tile: tl.tuple, positions: _SamplePositions) -> tl.tensor:
    row = tile[0]
    drawn = widen(tl.load(state.source_ptr + offset_of(row, positions.samples), row < positions.rows, 0.0))
    return drawn >= state.threshold.to(drawn.dtype)


class SamplePattern(StoredPattern):
    """One stored number for each sample, which is kept if that reaches the threshold."""

    def row_positions(self, shape: Ints, vector: int) -> _SamplePositions:
        if self.strides[-1] and shape[-1] > 1:
            raise Declined("its samples lie along the innermost dimension")
        return _SamplePositions(math.prod(shape[:-1]), steps(row_runs(shape, self.strides)), constant(_keep_samples))
