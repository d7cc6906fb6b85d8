"""Plans `dropout(activation(input + bias)) + residual` and its backward. An empty `activation` means none."""

import torch

from gems_dropout.ops.kernels.fused_dropout import fused_dropout_backward_kernel, fused_dropout_kernel
from gems_dropout.ops.rowwise import RowMask, Spec, check_sizes, empty_rows, row_geometry, row_index_type, sum_columns
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import Rows, split_rows, whole_row
from gems_dropout.tiling.vectors import PROGRAM_THREADS

VECTORS_PER_THREAD = 2
SUMMING_PROGRAMS = 32  # per multiprocessor, where they sum the bias's gradient


def _split(draft: Draft, mask: RowMask, first: TensorSpec, second: Spec, programs: int = 0) -> Rows:
    width, vector, interpreted = first.shape[-1], ALIGNMENT // first.dtype.itemsize, draft.chip.interpreted
    widest = min(whole_row(width), vector * PROGRAM_THREADS)
    choices = [widest] if interpreted else [widest, max(widest // 2, 4), max(widest // 4, 4)]
    return split_rows(
        first.shape,
        columns=min(choices, key=lambda columns: -width % columns),  # the fewest wasted lanes
        tile_size=VECTORS_PER_THREAD * vector * PROGRAM_THREADS,
        index_type=row_index_type(mask, first, second),
        programs=programs,
        interpreted=interpreted,
    )


def output_dtype(input: torch.Tensor | TensorSpec, residual: torch.Tensor | Spec) -> torch.dtype:
    return input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)


def forward(
    draft: Draft, mask: RowMask, input: TensorSpec, *, bias: Spec, residual: Spec, activation: str
) -> TensorSpec:
    check_sizes(input.shape[-1], bias)
    geometry = row_geometry(mask, input, residual)
    output = empty_rows(draft, output_dtype(input, residual), input.shape)
    rows = _split(draft, mask, input, residual)
    arguments = (output, input, bias, residual, mask.state, mask.scale, rows, *geometry, constant(activation))
    # Without an activation, unfused products make the result equal the plain operations' bit for bit.
    draft.launches.append(Launch(fused_dropout_kernel, rows.grid, arguments, fuse_products=bool(activation)))
    return output


def backward(
    draft: Draft,
    mask: RowMask,
    grad: TensorSpec,
    *,
    input: Spec,
    bias: Spec,
    activation: str,
    input_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> tuple[TensorSpec, Spec]:
    """The gradients of the input and, given its dtype, of the bias. Only an activation needs `input` and `bias`."""
    width = grad.shape[-1]
    check_sizes(width, bias)
    geometry, grad_input = row_geometry(mask, grad, input), empty_rows(draft, input_dtype, grad.shape)
    programs = SUMMING_PROGRAMS * draft.chip.multiprocessors if bias_dtype else 0
    rows = _split(draft, mask, grad, input, programs)
    sums = empty_rows(draft, arithmetic_type(grad.dtype), (1, rows.groups, width)) if bias_dtype else None
    arguments = (grad_input, sums, grad, input, bias, mask.state, mask.scale, rows, *geometry, constant(activation))
    draft.launches.append(Launch(fused_dropout_backward_kernel, rows.grid, arguments, fuse_products=bool(activation)))
    if not (sums and bias_dtype):
        return grad_input, None
    grad_bias = empty_rows(draft, bias_dtype, (width,))
    sum_columns(draft, sums, [grad_bias])
    return grad_input, grad_bias
