"""`dropout(activation(input + bias)) + residual` in one pass, and its backward in another."""

from gems_dropout.ops.fused.fused_dropout.activation_kernels import activate
from gems_dropout.rng.mask import State, keep_rows
from gems_dropout.runtime.floats import choose
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.rows import RowLayout, Rows, load_parameter, load_rows, row_tile, store_column_sums, store_rows


@triton.jit
def fused_dropout_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: tl.tuple,
    input_layout: RowLayout,
    residual_layout: RowLayout,
    ACTIVATION: tl.constexpr,
) -> None:
    tile = row_tile(rows, 0)
    value = load_rows(input_ptr, tile, input_layout)
    if residual_ptr is not None:
        residual = load_rows(residual_ptr, tile, residual_layout)
    if bias_ptr is not None:
        value += load_parameter(bias_ptr, tile, rows)
    if ACTIVATION != "":
        value, _ = activate(value, ACTIVATION, output_ptr.dtype.element_ty.primitive_bitwidth == 16)
    if state.threshold is not None:
        value *= choose(keep_rows(state, tile, positions), scale, 0.0, value.dtype)
    if residual_ptr is not None:
        value += residual
    store_rows(output_ptr, tile, rows, value)


@triton.jit
def fused_dropout_backward_kernel(
    grad_input_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    input_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: tl.tuple,
    grad_layout: RowLayout,
    input_layout: RowLayout,
    ACTIVATION: tl.constexpr,
) -> None:
    columns = row_tile(rows, 0)
    if bias_ptr is not None:
        bias = load_parameter(bias_ptr, columns, rows)
    if sums_ptr is not None:
        grad_bias = tl.zeros((rows.block_rows, rows.block_columns), sums_ptr.dtype.element_ty)
    for row_pass in range(rows.passes):
        tile = row_tile(rows, row_pass)
        grad = load_rows(grad_ptr, tile, grad_layout)
        if ACTIVATION != "":
            hidden = load_rows(input_ptr, tile, input_layout)
            if bias_ptr is not None:
                hidden += bias
            grad *= activate(hidden, ACTIVATION, grad_ptr.dtype.element_ty.primitive_bitwidth == 16)[1]
        if state.threshold is not None:
            grad *= choose(keep_rows(state, tile, positions), scale, 0.0, grad.dtype)
        elif ACTIVATION == "relu":
            # Given its output in place of its input, ReLU's slope is the mask too.
            grad *= tl.full((), scale, grad.dtype)
        store_rows(grad_input_ptr, tile, rows, grad)
        if sums_ptr is not None:
            grad_bias += grad
    if sums_ptr is not None:
        store_column_sums(sums_ptr, 0, columns, rows, grad_bias)
