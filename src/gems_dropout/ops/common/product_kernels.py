"""Matrix products that cuBLAS lacks: those of fp32 factors on tensor cores, and those with more work on the result.

An fp32 number is exactly the sum of three bf16 terms, and an fp16 number of two. A product of such sums is a few
products of bf16 matrices.
"""

from typing import NamedTuple

from gems_dropout.runtime.floats import add_product, factor, narrow, widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.indexing import Divisor, divide
from gems_dropout.tiling.matrices import MatrixLayout, load_matrix, locate_matrix

_INFINITY = tl.constexpr(float("inf"))


class Factors(NamedTuple):
    """How a program runs along the axis that the product sums."""

    left: MatrixLayout
    right: MatrixLayout
    left_terms: tl.constexpr  # Both are 1 if nothing is split.
    right_terms: tl.constexpr
    block: tl.constexpr
    stages: tl.constexpr
    passes: int | tl.constexpr


@triton.jit
def _bf16_terms(value: tl.tensor) -> tuple:
    """The largest first. The compiler drops those that are not used."""
    high = factor(value, tl.bfloat16, False)
    rest = widen(value) - widen(high)
    middle = factor(rest, tl.bfloat16, False)
    return high, middle, factor(rest - widen(middle), tl.bfloat16, False)


@triton.jit
def product_by_terms(
    left: tl.tensor, right: tl.tensor, LEFT_TERMS: tl.constexpr, RIGHT_TERMS: tl.constexpr
) -> tl.tensor:
    """Leaves out each pair of terms that is smaller than either factor's last term."""
    lefts, rights = _bf16_terms(left), _bf16_terms(right)
    total = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for order in tl.static_range(2, 0, -1):
        for at in tl.static_range(order + 1):
            if at < LEFT_TERMS and order - at < RIGHT_TERMS:  # noqa: SIM102
                if order < LEFT_TERMS or order < RIGHT_TERMS:
                    total = tl.dot(lefts[at], rights[order - at], total, input_precision="ieee")
    # An infinity makes these NaN, or infinite with any sign. The leading terms give the right one.
    total = tl.where(tl.abs(total) < _INFINITY, total, 0.0)
    return tl.dot(lefts[0], rights[0], total, input_precision="ieee")


@triton.jit
def tile_of_product(
    left_ptr: tl.tensor, right_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, run: tl.tensor, factors: Factors
) -> tl.tensor:
    """In fp32, summed over the `run`-th stretch of `passes` blocks."""
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for step in tl.range(factors.passes, num_stages=factors.stages):
        inner = tl.cast(run * factors.passes + step, row.dtype) * factors.block + tl.arange(0, factors.block)
        left = load_matrix(left_ptr, row, inner[None, :], factors.left)
        right = load_matrix(right_ptr, inner[:, None], column, factors.right)
        if factors.left_terms * factors.right_terms > 1:
            # Tensor cores cut bits off as they sum, so a long sum is left to the ordinary adder.
            total += product_by_terms(left, right, factors.left_terms, factors.right_terms)
        else:
            total = add_product(total, factor(left, left.dtype, False), factor(right, right.dtype, False), False)
    return total


class OutputTiles(NamedTuple):
    place: MatrixLayout
    size_in_units: int  # of the output, and so from one run's sums to the next
    rows: tl.constexpr
    columns: tl.constexpr
    inner_blocks: Divisor  # along the axis on which neighbouring programs lie
    index_type: tl.constexpr


@triton.jit
def dropout_product_kernel(
    output_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    scale: tl.tensor,
    factors: Factors,
    tiles: OutputTiles,
    addend_layout: MatrixLayout,
) -> None:
    """`scale * left @ right + addend`. Each run along the grid's second axis leaves an output of its own."""
    if tiles.place.by_columns:
        column_block, row_block = divide(tl.program_id(0), tiles.inner_blocks)
    else:
        row_block, column_block = divide(tl.program_id(0), tiles.inner_blocks)
    row = row_block.to(tiles.index_type) * tiles.rows + tl.arange(0, tiles.rows)[:, None]
    column = column_block.to(tiles.index_type) * tiles.columns + tl.arange(0, tiles.columns)[None, :]
    total = tile_of_product(left_ptr, right_ptr, row, column, tl.program_id(1), factors)
    total *= tl.full((), scale, tl.float32)
    if addend_ptr is not None:
        total += widen(load_matrix(addend_ptr, row, column, addend_layout))
    offset, valid = locate_matrix(row, column, tiles.place)
    offset += tl.program_id(1).to(tiles.index_type) * (tiles.size_in_units * tiles.place.unit)
    tl.store(output_ptr + offset, narrow(total, output_ptr.dtype.element_ty), valid)
