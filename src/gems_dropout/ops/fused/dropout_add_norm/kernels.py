"""`norm(dropout(input + input_bias) + residual)` in one pass, and its backward in another."""

from gems_dropout.rng.mask import State, keep_rows
from gems_dropout.runtime.floats import choose, quotient, square_root
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.rows import RowLayout, Rows, load_parameter, load_rows, row_tile, store_column_sums, store_rows

WEIGHT_SUM = tl.constexpr(0)
BIAS_SUM = tl.constexpr(1)
INPUT_PARAMETER_SUM = tl.constexpr(2)  # for the input's bias or its scale

# A row of sums that fp16 may not hold is saved divided by SHRINKAGE, and its inverse deviation is negated to say so.
FP16_LIMIT = tl.constexpr(65000.0)
SHRINKAGE = tl.constexpr(65536.0)


@triton.jit
def _row_mean(value: tl.tensor, rows: Rows) -> tl.tensor:
    return quotient(tl.sum(value, 1, keep_dims=True), (rows.width_in_units * rows.unit).to(value.dtype))


@triton.jit
def dropout_add_norm_kernel(
    output_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    input_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    input_bias_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    eps: tl.tensor,
    rows: Rows,
    positions: tl.tuple,
    input_layout: RowLayout,
    residual_layout: RowLayout,
    CENTRED: tl.constexpr,
    SHRINKS: tl.constexpr,
    WIDEST: tl.constexpr,
) -> None:
    tile = row_tile(rows, 0)
    row, _, _, valid = tile
    total = load_rows(input_ptr, tile, input_layout)
    if residual_ptr is not None:
        residual = load_rows(residual_ptr, tile, residual_layout)
    tl.debug_barrier()  # Without it the assembler moves the loads after Philox, which then hides none of their wait.
    if input_bias_ptr is not None:
        total += load_parameter(input_bias_ptr, tile, rows)
    if input_scale_ptr is not None:
        total *= load_parameter(input_scale_ptr, tile, rows)
    if state.threshold is not None:
        # In two steps, because a factor for each element would take a register each until the residual arrives.
        total *= choose(keep_rows(state, tile, positions), 1.0, 0.0, total.dtype)
        factor = tl.full((), scale, total.dtype)
        total = total * factor if residual_ptr is None else tl.fma(total, factor, residual.to(total.dtype))
    elif residual_ptr is not None:
        total += residual
    if rows.block_columns > WIDEST:
        # The compiler can tell which registers this clears, and drops their share of Philox.
        total = tl.where(tl.arange(0, rows.block_columns)[None, :] < WIDEST, total, 0)
    if total_ptr is not None:
        store_rows(total_ptr, tile, rows, total)

    mean = tl.zeros(row.shape, total.dtype)
    if CENTRED:
        # Two passes, because E[x^2] - E[x]^2 cancels on rows with a large mean.
        mean = _row_mean(total, rows)
        total = tl.where(valid, total - mean, 0)
    deviation = square_root(_row_mean(total * total, rows) + tl.full((), eps, total.dtype))
    inverse_deviation = quotient(tl.full((), 1, total.dtype), deviation)
    if moments_ptr is not None:
        flagged = inverse_deviation
        if SHRINKS:
            is_large = tl.abs(mean) + deviation * tl.sqrt(tl.full((), rows.block_columns, total.dtype)) > FP16_LIMIT
            large_rows = row, tile[1], tile[2], valid & is_large
            store_rows(total_ptr, large_rows, rows, (total + mean) * (1 / SHRINKAGE))
            flagged = tl.where(is_large, -flagged, flagged)
        tl.store(moments_ptr + 2 * row, mean, row < rows.total)
        tl.store(moments_ptr + 2 * row + 1, flagged, row < rows.total)

    normed = total * inverse_deviation
    weight = load_parameter(weight_ptr, tile, rows).to(normed.dtype)
    if bias_ptr is not None:
        output = tl.fma(normed, weight, load_parameter(bias_ptr, tile, rows).to(normed.dtype))
    else:
        output = normed * weight
    store_rows(output_ptr, tile, rows, output)


@triton.jit
def dropout_add_norm_backward_kernel(
    grad_input_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    total_ptr: tl.tensor,
    input_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    input_scale_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: tl.tuple,
    grad_layout: RowLayout,
    grad_total_layout: RowLayout,
    total_layout: RowLayout,
    input_layout: RowLayout,
    CENTRED: tl.constexpr,
    SUMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = row_tile(rows, 0)
    weight = load_parameter(weight_ptr, columns, rows)
    if input_scale_ptr is not None:
        input_scale = load_parameter(input_scale_ptr, columns, rows)
    grad_weight = tl.zeros((rows.block_rows, rows.block_columns), sums_ptr.dtype.element_ty)
    grad_bias, grad_input_parameter = grad_weight, grad_weight
    for row_pass in tl.range(rows.passes, num_stages=STAGES):
        tile = row_tile(rows, row_pass)
        row = tile[0]
        grad = load_rows(grad_ptr, tile, grad_layout)
        normed = load_rows(total_ptr, tile, total_layout)
        inverse_deviation = tl.load(moments_ptr + 2 * row + 1, row < rows.total, 0.0)
        if total_ptr.dtype.element_ty == tl.float16:
            normed *= tl.where(inverse_deviation < 0, SHRINKAGE, 1.0)
            inverse_deviation = tl.abs(inverse_deviation)
        if CENTRED:
            normed -= tl.load(moments_ptr + 2 * row, row < rows.total, 0.0)
        normed *= inverse_deviation
        grad_weight += grad * normed
        grad_bias += grad

        grad *= weight
        projection = normed * _row_mean(grad * normed, rows)
        if CENTRED:
            projection += _row_mean(grad, rows)
        grad = (grad - projection) * inverse_deviation
        if grad_total_ptr is not None:
            grad += load_rows(grad_total_ptr, tile, grad_total_layout)
        if grad_residual_ptr is not None:
            store_rows(grad_residual_ptr, tile, rows, grad)
        if state.threshold is not None:
            grad *= choose(keep_rows(state, tile, positions), scale, 0.0, grad.dtype)
        if input_scale_ptr is not None:
            store_rows(grad_input_ptr, tile, rows, grad * input_scale)
        else:
            store_rows(grad_input_ptr, tile, rows, grad)
        if input_ptr is not None:
            grad *= load_rows(input_ptr, tile, input_layout)
        grad_input_parameter += grad

    # The compiler drops the sums that are not stored.
    store_column_sums(sums_ptr, WEIGHT_SUM, columns, rows, grad_weight)
    if SUMS > BIAS_SUM:
        store_column_sums(sums_ptr, BIAS_SUM, columns, rows, grad_bias)
    if SUMS > INPUT_PARAMETER_SUM:
        store_column_sums(sums_ptr, INPUT_PARAMETER_SUM, columns, rows, grad_input_parameter)
