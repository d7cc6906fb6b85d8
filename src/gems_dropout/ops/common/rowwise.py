"""What the planners of the row kernels share."""

import typing

import torch

from gems_dropout.rng.mask import Mask, RowPattern
from gems_dropout.rng.stock_stream import StockPattern
from gems_dropout.rng.stored import SamplePattern
from gems_dropout.runtime.language import tl
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Ints, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.rows import Rows, as_rows, row_layout, split_rows, whole_row
from gems_dropout.tiling.strides import extent, row_major
from gems_dropout.tiling.vectors import PROGRAM_THREADS

Spec = TensorSpec | None

VECTORS_PER_THREAD = 2
SUMMING_PROGRAMS = 32  # per multiprocessor, where they sum a parameter's gradient


def empty_rows(draft: Draft, dtype: torch.dtype, shape: Ints) -> TensorSpec:
    return draft.empty(dtype, shape, row_major(shape))


def row_index_type(mask: Mask, first: TensorSpec, *others: Spec, reach: int = 0) -> tl.constexpr:
    """`reach` bounds the offsets into tensors of another shape."""
    strides = {mask.pattern.strides, first.strides, *[each.strides for each in others if each]}
    return index_type(reach, first.numel + mask.pattern.start + max([extent(first.shape, each) for each in strides]))


def streaming_rows(draft: Draft, first: TensorSpec, index_type: tl.constexpr, programs: int = 0) -> Rows:
    """For a kernel that needs no whole rows, and should move memory as a copy does."""
    width, vector, interpreted = first.shape[-1], ALIGNMENT // first.dtype.itemsize, draft.chip.interpreted
    widest = min(whole_row(width), vector * PROGRAM_THREADS)
    choices = [widest] if interpreted else [widest, max(widest // 2, 4), max(widest // 4, 4)]
    return split_rows(
        first.shape,
        columns=min(choices, key=lambda columns: -width % columns),  # the fewest wasted lanes
        tile_size=VECTORS_PER_THREAD * vector * PROGRAM_THREADS,
        index_type=index_type,
        programs=programs,
        interpreted=interpreted,
    )


def in_order(
    order: Ints, mask: Mask, first: TensorSpec, second: Spec, *, keeps_columns: bool = False
) -> tuple[Mask, TensorSpec, Spec]:
    """The mask and the tensors as the kernels must see them to write a result whose dimensions lie in `order`."""
    pattern = typing.cast(StockPattern | SamplePattern, mask.pattern)
    all_strides = pattern.strides, first.strides, (second or first).strides
    shape, (of_mask, of_first, of_second) = as_rows(first.shape, all_strides, order, keeps_columns=keeps_columns)
    return (
        mask._replace(pattern=pattern._replace(strides=of_mask)),
        first._replace(shape=shape, strides=of_first),
        second and second._replace(shape=shape, strides=of_second),
    )


def row_geometry(mask: Mask, first: TensorSpec, *others: Spec) -> tuple:
    """The mask's positions, then each tensor's layout."""
    shape = first.shape
    if any(other and other.shape != shape for other in others):
        raise RuntimeError(f"a fused kernel's tensors must all have the shape {tuple(shape)}")
    positions = typing.cast(RowPattern, mask.pattern).row_positions(shape, ALIGNMENT // first.dtype.itemsize)
    return positions, *[each and row_layout(shape, each.strides) for each in (first, *others)]


def check_sizes(size: int, *parameters: Spec) -> None:
    for each in parameters:
        if each and each.numel != size:
            raise RuntimeError(f"a fused kernel needs {size} values, but got a tensor of shape {tuple(each.shape)}")
