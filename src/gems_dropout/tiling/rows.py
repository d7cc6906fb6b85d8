"""Tiles for kernels that see a tensor as rows along its last dimension.

A tile is `(row, first_column, column, valid)`, where `row` is a column vector and `column` a row vector.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import narrow, sum_of_rows, widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.indexing import Divisor, Steps, common_unit, divide, divisor, offset_of, step_constant, steps
from gems_dropout.tiling.strides import Ints, Run, cdiv, next_power_of_2, runs_of
from gems_dropout.tiling.vectors import MAX_WIDTH, block_size

INTERPRETER_GROUPS = 2
WIDE_ENOUGH = 256


class Rows(NamedTuple):
    """A program takes one block of columns, and every `groups`-th block of rows, in `passes` passes."""

    total: int
    width_in_units: int
    unit: tl.constexpr
    block_rows: tl.constexpr
    block_columns: tl.constexpr
    column_blocks: Divisor
    groups: int
    passes: int | tl.constexpr
    index_type: tl.constexpr

    @property
    def grid(self) -> tuple[int, int]:
        return self.groups * self.column_blocks.value, 1


def split_rows(
    shape: Ints, columns: int, tile_size: int, index_type: tl.constexpr, *, programs: int, interpreted: bool
) -> Rows:
    """Tiles `columns` wide, each with a program of its own unless about `programs` are to share them."""
    total, width = math.prod(shape[:-1]), shape[-1]
    block_rows = block_size(total, columns, max(tile_size // columns, 1), interpreted=interpreted)
    column_blocks, row_blocks = cdiv(width, columns), cdiv(total, block_rows)
    groups = row_blocks
    if programs:
        groups = min(groups, INTERPRETER_GROUPS if interpreted else max(programs // column_blocks, 1))
    passes = cdiv(row_blocks, groups)
    unit = math.gcd(width, MAX_WIDTH)
    return Rows(
        total,
        width // unit,
        constant(unit),
        constant(block_rows),
        constant(columns),
        divisor(column_blocks),
        cdiv(row_blocks, passes),
        constant(passes) if interpreted else passes,  # Triton 3.6 cannot interpret a run-time loop bound.
        index_type,
    )


def as_rows(shape: Ints, all_strides: Sequence[Ints], order: Ints, *, keeps_columns: bool) -> tuple[Ints, list[Ints]]:
    """A shape and several tensors' strides with the dimensions in `order`. Short rows are joined where all allow it."""
    shape, *strides = [tuple([each[dim] for dim in order]) for each in (shape, *all_strides)]
    while len(shape) > 1 and shape[-1] < WIDE_ENOUGH and not keeps_columns:
        if any(each[-2] != shape[-1] * each[-1] for each in strides):
            break
        shape, strides = (*shape[:-2], shape[-2] * shape[-1]), [(*each[:-2], each[-1]) for each in strides]
    return shape, strides


def whole_row(width: int) -> int:
    """The narrowest tile that holds a row, and at least one Philox block."""
    return max(next_power_of_2(width), 4)


@triton.jit
def tile_at(rows: Rows, row_block: tl.tensor, column_block: tl.tensor) -> tuple:
    first_row = tl.cast(row_block, rows.index_type) * rows.block_rows
    first_column = tl.cast(column_block, rows.index_type) * rows.block_columns
    row = first_row + tl.arange(0, rows.block_rows)[:, None]
    column = first_column + tl.arange(0, rows.block_columns)[None, :]
    return row, first_column, column, (row < rows.total) & (column < rows.width_in_units * rows.unit)


@triton.jit
def row_tile(rows: Rows, row_pass: tl.tensor) -> tuple:
    group, column_block = divide(tl.program_id(0), rows.column_blocks)
    return tile_at(rows, group + row_pass * rows.groups, column_block)


@triton.jit
def group_starts(tile: tl.tuple, GROUP: tl.constexpr) -> tl.tensor:
    """Every `GROUP`-th column of the tile."""
    return tile[1] + tl.arange(0, tile[3].shape[1] // GROUP)[None, :] * GROUP


class RowLayout(NamedTuple):
    rows: Steps
    column_stride: int | tl.constexpr


def row_runs(shape: Ints, strides: Ints) -> Sequence[Run]:
    runs = runs_of(shape, strides, range(len(shape) - 1))
    return runs if runs[0].size > 1 else [Run(1, 0)]


def row_layout(shape: Ints, strides: Ints) -> RowLayout:
    runs = row_runs(shape, strides)
    return RowLayout(steps(runs, common_unit(runs, math.gcd(shape[-1], MAX_WIDTH))), step_constant(strides[-1]))


@triton.jit
def locate_rows(tile: tl.tuple, place: RowLayout) -> tl.tensor:
    return offset_of(tile[0], place.rows) + tile[2] * place.column_stride


@triton.jit
def load_rows(pointer: tl.tensor, tile: tl.tuple, place: RowLayout) -> tl.tensor:
    """Zero outside the tensor."""
    return widen(tl.load(pointer + locate_rows(tile, place), tile[3], 0.0))


@triton.jit
def store_rows(pointer: tl.tensor, tile: tl.tuple, rows: Rows, value: tl.tensor) -> None:
    """Into a row-major tensor."""
    offset = tile[0] * (rows.width_in_units * rows.unit) + tile[2]
    tl.store(pointer + offset, narrow(value, pointer.dtype.element_ty), tile[3])


@triton.jit
def load_parameter(pointer: tl.tensor, tile: tl.tuple, rows: Rows) -> tl.tensor:
    return widen(tl.load(pointer + tile[2], tile[2] < rows.width_in_units * rows.unit, 0.0))


@triton.jit
def store_column_sums(pointer: tl.tensor, which: tl.constexpr, tile: tl.tuple, rows: Rows, value: tl.tensor) -> None:
    """Into `[which, group]` of a (sums, groups, width) tensor. Unlike atomics, this repeats bit for bit."""
    group, _ = divide(tl.program_id(0), rows.column_blocks)
    width = rows.width_in_units * rows.unit
    offset = (rows.groups * which + group).to(rows.index_type) * width + tile[2]
    tl.store(pointer + offset, sum_of_rows(value), tile[2] < width)
