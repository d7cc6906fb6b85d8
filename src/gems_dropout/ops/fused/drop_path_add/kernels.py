"""`drop_path(input * channel_scale) + residual` in one pass, and its backward in another."""

from gems_dropout.rng.mask import State, keep_rows
from gems_dropout.runtime.floats import choose
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.indexing import Divisor, divide
from gems_dropout.tiling.rows import RowLayout, Rows, load_parameter, load_rows, row_tile, store_column_sums, store_rows


@triton.jit
def _moved(tile: tl.tuple, rows: Rows, places_ptr: tl.tensor, sample_rows: Divisor) -> tuple:
    """The tile in a tensor whose samples lie at other places. One that has no place there reads as zeros."""
    row, first_column, column, valid = tile
    if places_ptr is not None:
        sample, within = divide(row, sample_rows)
        place = tl.load(places_ptr + sample, row < rows.total, -1)
        row, valid = tl.maximum(place, 0).to(row.dtype) * sample_rows.value + within, valid & (place >= 0)
    return row, first_column, column, valid


@triton.jit
def _dropped(value: tl.tensor, state: State, scale: tl.tensor, tile: tl.tuple, positions: tl.tuple) -> tl.tensor:
    if state.threshold is not None:
        value *= choose(keep_rows(state, tile, positions), scale, 0.0, value.dtype)
    else:
        value *= tl.full((), scale, value.dtype)
    return value


@triton.jit
def drop_path_add_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    channel_scale_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    sample_rows: Divisor,
    positions: tl.tuple,
    residual_layout: RowLayout,
    input_layout: RowLayout,
) -> None:
    tile = row_tile(rows, 0)
    residual = load_rows(residual_ptr, tile, residual_layout)
    value = load_rows(input_ptr, _moved(tile, rows, slots_ptr, sample_rows), input_layout)
    if channel_scale_ptr is not None:
        value *= load_parameter(channel_scale_ptr, tile, rows)
    store_rows(output_ptr, tile, rows, _dropped(value, state, scale, tile, positions) + residual)


@triton.jit
def drop_path_add_backward_kernel(
    grad_input_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    input_ptr: tl.tensor,
    channel_scale_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    sample_rows: Divisor,
    positions: tl.tuple,
    grad_layout: RowLayout,
    input_layout: RowLayout,
) -> None:
    columns = row_tile(rows, 0)
    if channel_scale_ptr is not None:
        channel_scale = load_parameter(channel_scale_ptr, columns, rows)
    if sums_ptr is not None:
        grad_scale = tl.zeros((rows.block_rows, rows.block_columns), sums_ptr.dtype.element_ty)
    for row_pass in range(rows.passes):
        tile = row_tile(rows, row_pass)
        grad = load_rows(grad_ptr, _moved(tile, rows, samples_ptr, sample_rows), grad_layout)
        grad = _dropped(grad, state, scale, tile, positions)
        if sums_ptr is not None:
            grad_scale += grad * load_rows(input_ptr, tile, input_layout)
        if channel_scale_ptr is not None:
            grad *= channel_scale
        store_rows(grad_input_ptr, tile, rows, grad)
    if sums_ptr is not None:
        store_column_sums(sums_ptr, 0, columns, rows, grad_scale)
