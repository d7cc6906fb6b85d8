"""Plans the op's kernels."""

from typing import NamedTuple

import torch

from gems_dropout.ops.common.column_sums import sum_columns
from gems_dropout.ops.common.rowwise import Spec, check_sizes, empty_rows, row_geometry, row_index_type
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall
from gems_dropout.ops.fused.dropout_linear.kernels import Product, dropout_linear_backward_kernel, dropout_linear_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime import reasons
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import Rows, row_layout, split_rows
from gems_dropout.tiling.strides import next_power_of_2, row_major

MAX_RANK = 128  # A program holds whole rows of the output in registers.
LEAST_BLOCK = 16  # of a matrix product, along each side
SUM_TILE = (16, 256)


class Tiling(NamedTuple):
    rows: int
    columns: int
    stages: int
    programs: int = 0  # per multiprocessor, where they sum the weight's gradient
    warps: int = 4


# By the most bytes in a column of the weight's tile, which a program holds in registers.
FORWARD = {128: Tiling(32, 128, stages=3), 256: Tiling(32, 64, stages=3), 1024: Tiling(32, 32, stages=3)}
BACKWARD = {
    32: Tiling(32, 128, stages=2, programs=6),
    128: Tiling(64, 64, stages=2, programs=8),
    256: Tiling(32, 32, stages=2, programs=8),
}
# Without tensor cores a thread holds whole rows of both factors, so 32 and 64 bits take few rows.
WIDE_BACKWARD = {
    128: Tiling(16, 64, stages=2, programs=4),
    256: Tiling(16, 64, stages=2, programs=2, warps=8),
    1024: Tiling(16, 32, stages=2, programs=2, warps=8),
}


def takes_rank(rank: int) -> bool:
    return 0 < rank <= MAX_RANK


def _product(draft: Draft, mask: Mask, weight: TensorSpec, dtype: torch.dtype, tf32: bool) -> Product:
    if mask.state.threshold is None:
        raise Declined(reasons.NOTHING_TO_DRAW)
    if not takes_rank(weight.shape[0]):
        raise Declined(f"rank {weight.shape[0]} is outside the kernel's range of 1 to {MAX_RANK}")
    return Product(
        rank=weight.shape[0],
        block=constant(max(next_power_of_2(weight.shape[0]), LEAST_BLOCK)),
        dtype=constant(TRITON_TYPES[dtype]),
        sum_dtype=constant(TRITON_TYPES[arithmetic_type(dtype)]),
        tf32=constant(tf32 and draft.chip.has_tf32),
    )


def _tiling(tilings: dict[int, Tiling], draft: Draft, product: Product, dtype: torch.dtype) -> Tiling:
    column_bytes = product.block.value * dtype.itemsize
    tiling = next(each for most, each in tilings.items() if column_bytes <= most)
    # The tensors may be wider than the factors. A third of the shared memory is left for those.
    stage_bytes = tiling.columns * (2 * tiling.rows + product.block.value) * arithmetic_type(dtype).itemsize
    return tiling._replace(stages=min(tiling.stages, 1 + draft.chip.shared_memory_bytes * 2 // 3 // stage_bytes))


def _split(draft: Draft, mask: Mask, tiling: Tiling, weight: TensorSpec, *tensors: Spec) -> Rows:
    first, *others = tensors
    assert first
    if weight.shape[1:] != first.shape[-1:]:
        raise RuntimeError(f"a fused kernel cannot multiply {tuple(first.shape)} by the weight {tuple(weight.shape)}")
    programs = tiling.programs * draft.chip.multiprocessors
    return split_rows(
        first.shape,
        columns=tiling.columns,
        tile_size=tiling.rows * tiling.columns,
        index_type=row_index_type(mask, first, *others, reach=_reach(first, weight, programs * tiling.columns)),
        programs=programs,
        interpreted=draft.chip.interpreted,
    )


def _reach(input: TensorSpec, weight: TensorSpec, summed_columns: int) -> int:
    """A bound on the offsets into the output, the weight and the partial sums."""
    rank, width = weight.shape
    return max(input.numel // width * rank, weight.numel + rank * summed_columns)


def forward(draft: Draft, mask: Mask, call: LinearCall[TensorSpec], output: TensorSpec) -> None:
    product = _product(draft, mask, call.weight, call.dtype, call.tf32)
    tiling = _tiling(FORWARD, draft, product, call.dtype)
    rows = _split(draft, mask, tiling, call.weight, call.input)
    check_sizes(product.rank, call.bias)
    # Here a program's passes run along its rows.
    passes = rows.column_blocks.value
    rows = rows._replace(passes=constant(passes) if draft.chip.interpreted else passes)
    geometry = (product, rows, *row_geometry(mask, call.input), constant(tiling.stages))
    arguments = (output, call.input, call.weight, call.bias, mask.state, mask.scale, *geometry)
    draft.launches.append(Launch(dropout_linear_kernel, (rows.groups, 1), arguments, tiling.warps))


def backward(draft: Draft, mask: Mask, call: LinearBackward[TensorSpec], *results: Spec) -> None:
    grad_input, grad_weight, grad_bias = results
    grad, input, weight, shape = call.grad, call.input, call.weight, tuple(call.mask_shape)
    product = _product(draft, mask, weight, grad.dtype, call.tf32)
    if grad.shape[-1] != product.rank:
        raise RuntimeError(f"a fused kernel needs a gradient {product.rank} wide, but got {tuple(grad.shape)}")
    tiling = _tiling(BACKWARD if grad.dtype.itemsize == 2 else WIDE_BACKWARD, draft, product, grad.dtype)
    whole = TensorSpec(-1, (input or grad_input or grad).dtype, shape, row_major(shape))
    rows = _split(draft, mask, tiling, weight, whole, input, call.addend, grad._replace(shape=shape))
    positions, _, *layouts = row_geometry(mask, whole, input, call.addend)
    weight_sums = grad_weight and empty_rows(draft, arithmetic_type(grad.dtype), (1, rows.groups, weight.numel))
    bias_sums = grad_bias and empty_rows(draft, arithmetic_type(grad.dtype), (1, rows.groups, product.rank))
    tensors = (grad_input, weight_sums, bias_sums, grad, input, call.addend, weight)
    geometry = (product, rows, positions, row_layout(grad.shape, grad.strides), *layouts, constant(tiling.stages))
    arguments = (*tensors, mask.state, mask.scale, *geometry)
    draft.launches.append(Launch(dropout_linear_backward_kernel, rows.grid, arguments, tiling.warps))
    if weight_sums:
        sum_columns(draft, weight_sums, [grad_weight], tile=SUM_TILE)
    if bias_sums:
        sum_columns(draft, bias_sums, [grad_bias])
