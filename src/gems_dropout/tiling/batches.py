"""Tiles of a batch of matrices, which has any strides and may broadcast."""

import math
from typing import NamedTuple

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import narrow
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.runtime.plan import ALIGNMENT, TensorSpec
from gems_dropout.tiling.indexing import Steps, offset_of, step_constant, steps
from gems_dropout.tiling.rows import row_runs
from gems_dropout.tiling.strides import Ints, Run
from gems_dropout.tiling.vectors import MAX_WIDTH


class Matrices(NamedTuple):
    """Counting in units tells the compiler that wide loads are aligned."""

    pointer: KernelArgument
    starts: Steps
    rows: int
    shares_rows: tl.constexpr  # whether one row stands for all
    repeats_last_row: tl.constexpr  # Loads beyond it then need no predicate.
    columns_in_units: int | tl.constexpr
    row_stride_in_units: int | tl.constexpr
    column_stride: int | tl.constexpr
    unit: tl.constexpr


def broadcast_to(tensor: TensorSpec, shape: Ints) -> TensorSpec:
    added = len(shape) - len(tensor.shape)
    sizes = zip(tensor.shape, shape[added:], tensor.strides, strict=True)
    strides = (0,) * added + tuple([stride * (size == wanted) for size, wanted, stride in sizes])
    return tensor._replace(shape=shape, strides=strides)


def matrices(tensor: TensorSpec, *, repeats_last_row: bool = False, least_runs: int = 1) -> Matrices:
    (rows, columns), (row_stride, column_stride) = tensor.shape[-2:], tensor.strides[-2:]
    runs = row_runs(tensor.shape[:-1], tensor.strides[:-1])
    widest = min(MAX_WIDTH, ALIGNMENT // tensor.dtype.itemsize)
    unit = math.gcd(widest, columns, row_stride, *[run.stride for run in runs]) if column_stride == 1 else 1
    return Matrices(
        pointer=tensor,
        starts=steps([*runs, *[Run(1, 0)] * (least_runs - len(runs))], unit),
        rows=rows,
        shares_rows=constant(not row_stride),
        repeats_last_row=constant(repeats_last_row),
        columns_in_units=columns // unit,
        row_stride_in_units=row_stride // unit if column_stride == 1 else step_constant(row_stride),
        column_stride=step_constant(column_stride),
        unit=constant(unit),
    )


@triton.jit
def _locate(place: Matrices, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple:
    offset = offset_of(batch, place.starts) + column * place.column_stride
    exists = column < place.columns_in_units * place.unit
    if place.repeats_last_row and not place.shares_rows:
        offset += tl.minimum(row, place.rows - 1) * (place.row_stride_in_units * place.unit)
    elif not place.shares_rows:
        offset += row * (place.row_stride_in_units * place.unit)
        exists &= row < place.rows
    return place.pointer + offset, exists


@triton.jit
def load_tile(place: Matrices, batch: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """For rows along one axis and columns along the other. It keeps its dtype, and is zero outside the matrix."""
    address, exists = _locate(place, batch, row, column)
    return tl.broadcast_to(
        tl.load(address, exists, 0.0 if place.pointer.dtype.element_ty.is_floating() else 0),
        (row.shape[0] * column.shape[0], row.shape[1] * column.shape[1]),
    )


@triton.jit
def store_tile(place: Matrices, batch: tl.tensor, row: tl.tensor, column: tl.tensor, value: tl.tensor) -> None:
    address, exists = _locate(place, batch, row, column)
    tl.store(address, narrow(value, place.pointer.dtype.element_ty), exists)
