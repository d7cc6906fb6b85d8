"""A kernel for each direction that takes one pass over the input, and one that masks what other products take."""

from typing import NamedTuple

from gems_dropout.ops.common.product_kernels import Factors, tile_of_product
from gems_dropout.rng.mask import State, keep_rows
from gems_dropout.runtime.floats import add_product, choose, factor, narrow, sum_of_rows, widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.indexing import divide
from gems_dropout.tiling.rows import RowLayout, Rows, load_rows, row_tile, store_rows, tile_at


class Narrow(NamedTuple):
    """A product whose whole output rows fit in a program's registers."""

    rank: int  # the output's width
    block: tl.constexpr
    dtype: tl.constexpr
    tf32: tl.constexpr


@triton.jit
def _narrow_tile(tile: tl.tuple, rows: Rows, product: Narrow) -> tuple:
    """The same rows of the output."""
    column = tl.arange(0, product.block)[None, :]
    return tile[0], 0, column, (tile[0] < rows.total) & (column < product.rank)


@triton.jit
def _weight_tile(tile: tl.tuple, rows: Rows, product: Narrow) -> tuple:
    """The offsets of the same columns of the weight, and which of them exist."""
    row, width = tl.arange(0, product.block).to(rows.index_type)[:, None], rows.width_in_units * rows.unit
    return row * width + tile[2], (row < product.rank) & (tile[2] < width)


@triton.jit
def _load_weight(pointer: tl.tensor, tile: tl.tuple, rows: Rows, product: Narrow) -> tl.tensor:
    offset, valid = _weight_tile(tile, rows, product)
    return factor(tl.load(pointer + offset, valid, 0.0), product.dtype, product.tf32)


@triton.jit
def _zeroed(value: tl.tensor, keep: tl.tensor, product: Narrow) -> tl.tensor:
    """The scale is left to the sum, which saves a rounding."""
    return factor(value * choose(keep, 1.0, 0.0, value.dtype), product.dtype, product.tf32)


@triton.jit
def dropout_linear_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    product: Narrow,
    rows: Rows,
    positions: tl.tuple,
    input_layout: RowLayout,
    STAGES: tl.constexpr,
) -> None:
    """Each run of columns, along the grid's second axis, leaves an output of its own."""
    total, run = tl.zeros((rows.block_rows, product.block), tl.float32), tl.program_id(1)
    for step in tl.range(rows.passes, num_stages=STAGES):
        tile = tile_at(rows, tl.program_id(0), run * rows.passes + step)
        input = load_rows(input_ptr, tile, input_layout)
        weight = _load_weight(weight_ptr, tile, rows, product)
        kept = _zeroed(input, keep_rows(state, tile, positions), product)
        total = add_product(total, kept, tl.trans(weight), product.tf32)
    row, _, column, valid = _narrow_tile(tile_at(rows, tl.program_id(0), 0), rows, product)
    total *= tl.full((), scale, total.dtype)
    if bias_ptr is not None:
        total += widen(tl.load(bias_ptr + column, column < tl.where(run == 0, product.rank, 0), 0.0))
    offset = (run.to(rows.index_type) * rows.total + row) * product.rank + column
    tl.store(output_ptr + offset, narrow(total, output_ptr.dtype.element_ty), valid)


@triton.jit
def dropout_linear_backward_kernel(
    grad_input_ptr: tl.tensor,
    weight_sums_ptr: tl.tensor,
    bias_sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    product: Narrow,
    rows: Rows,
    positions: tl.tuple,
    grad_layout: RowLayout,
    input_layout: RowLayout,
    STAGES: tl.constexpr,
) -> None:
    columns = row_tile(rows, 0)
    weight = _load_weight(weight_ptr, columns, rows, product)
    grad_weight = tl.zeros((product.block, rows.block_columns), tl.float32)
    grad_bias = tl.zeros((rows.block_rows, product.block), tl.float32)
    for row_pass in tl.range(rows.passes, num_stages=STAGES):
        tile = row_tile(rows, row_pass)
        grad = load_rows(grad_ptr, _narrow_tile(tile, rows, product), grad_layout)
        if bias_sums_ptr is not None:
            grad_bias += grad
        grad = factor(grad, product.dtype, product.tf32)
        keep = keep_rows(state, tile, positions)
        if weight_sums_ptr is not None:
            kept = _zeroed(load_rows(input_ptr, tile, input_layout), keep, product)
            grad_weight = add_product(grad_weight, tl.trans(grad), kept, product.tf32)
        if grad_input_ptr is not None:
            grad_input = add_product(tl.zeros(keep.shape, tl.float32), grad, weight, product.tf32)
            grad_input *= choose(keep, scale, 0.0, tl.float32)
            store_rows(grad_input_ptr, tile, rows, grad_input)

    # Each group of rows leaves sums of its own. Unlike atomics, this repeats bit for bit.
    group, column_block = divide(tl.program_id(0), rows.column_blocks)
    if weight_sums_ptr is not None:
        offset, valid = _weight_tile(columns, rows, product)
        start = group.to(rows.index_type) * product.rank * (rows.width_in_units * rows.unit)
        tl.store(weight_sums_ptr + start + offset, grad_weight * tl.full((), scale, tl.float32), valid)
    if bias_sums_ptr is not None:
        column = tl.arange(0, product.block)[None, :]
        is_wanted = column < tl.where(column_block == 0, product.rank, 0)
        tl.store(bias_sums_ptr + group * product.rank + column, sum_of_rows(grad_bias), is_wanted)


@triton.jit
def dropout_linear_masking_kernel(
    zeroed_ptr: tl.tensor,
    input_ptr: tl.tensor,
    grad_input_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    factors: Factors,
    rows: Rows,
    positions: tl.tuple,
    input_layout: RowLayout,
    grad_input_layout: RowLayout,
) -> None:
    """One draw zeroes a copy of the input, and masks the input's gradient.

    With `factors` that gradient is `grad @ weight`. Otherwise it has been written already.
    """
    tile = row_tile(rows, 0)
    if factors is not None:
        grad_input = tile_of_product(grad_ptr, weight_ptr, tile[0], tile[2], 0, factors)
        grad_input = widen(narrow(grad_input * tl.full((), scale, tl.float32), grad_input_ptr.dtype.element_ty))
    elif grad_input_ptr is not None:
        grad_input = load_rows(grad_input_ptr, tile, grad_input_layout)
    if zeroed_ptr is not None:  # Any earlier, and it would hold registers during the product.
        input = load_rows(input_ptr, tile, input_layout)
    keep = choose(keep_rows(state, tile, positions), 1.0, 0.0, tl.float32)
    if zeroed_ptr is not None:
        store_rows(zeroed_ptr, tile, rows, input * keep)
    if grad_input_ptr is not None:
        store_rows(grad_input_ptr, tile, rows, grad_input * keep)
