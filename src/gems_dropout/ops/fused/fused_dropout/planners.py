"""Plans the op's kernels."""

from gems_dropout.ops.common.column_sums import sum_columns
from gems_dropout.ops.common.rowwise import (
    SUMMING_PROGRAMS,
    Spec,
    check_sizes,
    empty_rows,
    in_order,
    row_geometry,
    row_index_type,
    streaming_rows,
)
from gems_dropout.ops.fused.fused_dropout.formulas import FusedDropoutBackward, FusedDropoutCall
from gems_dropout.ops.fused.fused_dropout.kernels import fused_dropout_backward_kernel, fused_dropout_kernel
from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Launch, TensorSpec
from gems_dropout.tiling.strides import memory_order


def forward(draft: Draft, mask: Mask, call: FusedDropoutCall[TensorSpec], output: TensorSpec) -> None:
    input, residual, bias = call.input, call.residual, None if call.input_has_bias else call.bias
    check_sizes(input.shape[-1], bias)
    if call.output_strides:
        mask, input, residual = in_order(memory_order(call.output_strides), mask, input, residual)
    geometry = row_geometry(mask, input, residual)
    rows = streaming_rows(draft, input, row_index_type(mask, input, residual))
    arguments = (output, input, bias, residual, mask.state, mask.scale, rows, *geometry, constant(call.activation))
    # Without an activation, unfused products make the result equal the plain operations' bit for bit.
    draft.launches.append(Launch(fused_dropout_kernel, rows.grid, arguments, fuse_products=bool(call.activation)))


def backward(
    draft: Draft, mask: Mask, call: FusedDropoutBackward[TensorSpec], grad_input: Spec, grad_bias: Spec
) -> None:
    if not grad_input:
        return
    grad, input, bias = call.grad, call.input, None if call.input_has_bias else call.bias
    check_sizes(grad.shape[-1], bias)
    if call.input_is_output:
        mask = mask._replace(state=State())
    if call.order:
        mask, grad, input = in_order(call.order, mask, grad, input, keeps_columns=call.sum_columns)
    geometry, activation = row_geometry(mask, grad, input), constant(call.activation)
    programs = SUMMING_PROGRAMS * draft.chip.multiprocessors if grad_bias else 0
    rows = streaming_rows(draft, grad, row_index_type(mask, grad, input), programs)
    sums = grad_bias and empty_rows(draft, arithmetic_type(grad.dtype), (1, rows.groups, grad.shape[-1]))
    arguments = (grad_input, sums, grad, input, bias, mask.state, mask.scale, rows, *geometry, activation)
    launch = Launch(fused_dropout_backward_kernel, rows.grid, arguments, fuse_products=bool(call.activation))
    draft.launches.append(launch)
    if sums:
        sum_columns(draft, sums, [grad_bias])
