"""The first route: one kernel in each direction, for a narrow output."""

from typing import NamedTuple

import torch

from gems_dropout.ops.common.column_sums import FEW_GROUPS_TILE, sum_columns
from gems_dropout.ops.common.products import LEAST_BLOCK
from gems_dropout.ops.common.rowwise import Spec, empty_rows, row_geometry, row_index_type
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall
from gems_dropout.ops.fused.dropout_linear.kernels import Narrow, dropout_linear_backward_kernel, dropout_linear_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import Rows, row_layout, split_rows
from gems_dropout.tiling.strides import cdiv, next_power_of_2, row_major

SUM_TILE = (16, 256)
LEAST_RUN = 256  # of columns


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    programs: int  # per multiprocessor, among which the long sum is shared out
    warps: int = 4


# By the most bytes in a column of the weight's tile, which a program holds in registers.
FORWARD = {
    64: Tiling(32, 128, stages=3, programs=4),
    128: Tiling(64, 64, stages=3, programs=4),
    256: Tiling(32, 64, stages=3, programs=4),
}
BACKWARD = {32: Tiling(32, 128, stages=2, programs=6), 128: Tiling(32, 64, stages=2, programs=8)}
# Without tensor cores a thread holds whole rows of both factors, so full fp32 takes few rows.
FP32_BACKWARD = {64: Tiling(16, 64, stages=2, programs=4)}


def _product(draft: Draft, weight: TensorSpec, dtype: torch.dtype, tf32: bool) -> Narrow:
    return Narrow(
        rank=weight.shape[0],
        block=constant(max(next_power_of_2(weight.shape[0]), LEAST_BLOCK)),
        dtype=constant(TRITON_TYPES[dtype]),
        tf32=constant(tf32 and draft.chip.has_tf32),
    )


def _tiling(tilings: dict[int, Tiling], draft: Draft, product: Narrow, dtype: torch.dtype) -> Tiling:
    column_bytes = product.block.value * dtype.itemsize
    tiling = next(each for most, each in tilings.items() if column_bytes <= most)
    # The tensors may be wider than the factors. A third of the shared memory is left for those.
    stage_bytes = tiling.columns * (2 * tiling.rows + product.block.value) * torch.float32.itemsize
    return tiling._replace(stages=min(tiling.stages, 1 + draft.chip.shared_memory_bytes * 2 // 3 // stage_bytes))


def _split(draft: Draft, mask: Mask, tiling: Tiling, weight: TensorSpec, first: TensorSpec, *others: Spec) -> Rows:
    programs, (rank, width) = tiling.programs * draft.chip.multiprocessors, weight.shape
    # This bounds the offsets into the output, the weight and its partial sums.
    reach = max(first.numel // width * rank, weight.numel + rank * programs * tiling.columns)
    return split_rows(
        first.shape,
        columns=tiling.columns,
        tile_size=tiling.rows * tiling.columns,
        index_type=row_index_type(mask, first, *others, reach=reach),
        programs=programs,
        interpreted=draft.chip.interpreted,
    )


def forward(draft: Draft, mask: Mask, call: LinearCall[TensorSpec], output: TensorSpec) -> None:
    product = _product(draft, call.weight, call.dtype, call.tf32)
    tiling = _tiling(FORWARD, draft, product, call.dtype)
    rows = _split(draft, mask, tiling._replace(programs=0), call.weight, call.input)
    # Here a program's passes run along its rows.
    runs = min(tiling.programs * draft.chip.multiprocessors // rows.groups, call.weight.shape[1] // LEAST_RUN)
    passes = cdiv(rows.column_blocks.value, max(runs, 1))
    runs = cdiv(rows.column_blocks.value, passes)
    sums = empty_rows(draft, torch.float32, (1, runs, output.numel)) if runs > 1 else output
    rows = rows._replace(passes=constant(passes) if draft.chip.interpreted else passes)
    geometry = (product, rows, *row_geometry(mask, call.input), constant(tiling.stages))
    arguments = (sums, call.input, call.weight, call.bias, mask.state, mask.scale, *geometry)
    draft.launches.append(Launch(dropout_linear_kernel, (rows.groups, runs), arguments, tiling.warps))
    if runs > 1:
        sum_columns(draft, sums, [output], tile=FEW_GROUPS_TILE)


def backward(draft: Draft, mask: Mask, call: LinearBackward[TensorSpec], *results: Spec) -> None:
    grad_input, grad_weight, grad_bias = results
    grad, input, weight, shape = call.grad, call.input, call.weight, tuple(call.mask_shape)
    product = _product(draft, weight, grad.dtype, call.tf32)
    tiling = _tiling(
        BACKWARD if grad.dtype.itemsize == 2 or product.tf32.value else FP32_BACKWARD, draft, product, grad.dtype
    )
    whole = TensorSpec(-1, (input or grad_input or grad).dtype, shape, row_major(shape))
    rows = _split(draft, mask, tiling, weight, whole, input, grad._replace(shape=shape))
    positions, _, input_layout = row_geometry(mask, whole, input)
    weight_sums = grad_weight and empty_rows(draft, torch.float32, (1, rows.groups, weight.numel))
    bias_sums = grad_bias and empty_rows(draft, torch.float32, (1, rows.groups, product.rank))
    tensors = (grad_input, weight_sums, bias_sums, grad, input, weight)
    geometry = (product, rows, positions, row_layout(grad.shape, grad.strides), input_layout, constant(tiling.stages))
    arguments = (*tensors, mask.state, mask.scale, *geometry)
    draft.launches.append(Launch(dropout_linear_backward_kernel, rows.grid, arguments, tiling.warps))
    if weight_sums:
        sum_columns(draft, weight_sums, [grad_weight], tile=SUM_TILE)
    if bias_sums:
        sum_columns(draft, bias_sums, [grad_bias])
