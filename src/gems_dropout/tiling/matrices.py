"""Tiles of a matrix whose rows, or whose columns, are contiguous."""

import math
from typing import NamedTuple

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import MAX_WIDTH


class MatrixLayout(NamedTuple):
    """A line is a contiguous row or column. Counting in units tells the compiler that wide loads are aligned."""

    lines: int
    length_in_units: int
    stride_in_units: int
    unit: tl.constexpr
    by_columns: tl.constexpr


def matrix_layout(shape: Ints, strides: Ints) -> MatrixLayout:
    by_columns = strides[1] != 1
    (lines, length), stride = shape[::-1] if by_columns else shape, strides[by_columns]
    unit = math.gcd(length, stride, MAX_WIDTH)
    return MatrixLayout(lines, length // unit, stride // unit, constant(unit), constant(by_columns))


@triton.jit
def locate_matrix(row: tl.tensor, column: tl.tensor, place: MatrixLayout) -> tuple:
    """For a column vector of rows and a row vector of columns, the offsets and which of them exist."""
    if place.by_columns:
        line, along = column, row
    else:
        line, along = row, column
    offset = line * (place.stride_in_units * place.unit) + along
    return offset, (line < place.lines) & (along < place.length_in_units * place.unit)


@triton.jit
def load_matrix(pointer: tl.tensor, row: tl.tensor, column: tl.tensor, place: MatrixLayout) -> tl.tensor:
    """In its own dtype, and zero outside the matrix."""
    offset, valid = locate_matrix(row, column, place)
    return tl.load(pointer + offset, valid, 0.0)
