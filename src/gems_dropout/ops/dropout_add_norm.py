"""Plans `norm(dropout(input + input_bias) + residual)` and its backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_dropout.ops.kernels.dropout_add_norm import dropout_add_norm_backward_kernel, dropout_add_norm_kernel
from gems_dropout.ops.rowwise import RowMask, Spec, check_sizes, empty_rows, row_geometry, row_index_type
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import Rows, split_rows, whole_row
from gems_dropout.tiling.strides import cdiv

MAX_ROW = 16384  # A program holds a whole row in registers.
LEAST_TILE = 4096
ELEMENTS_PER_THREAD = 32
BACKWARD_WARPS = 8  # per multiprocessor
PREFETCHED_TILES = 2


class Parameters(NamedTuple):
    weight: TensorSpec
    bias: Spec
    input_bias: Spec


def _tile_size(width: int) -> int:
    return max(whole_row(width), LEAST_TILE)


def _width_bound(width: int) -> int:
    """In a tile of one row, each of a thread's vectors lies in another quarter. The last may be idle."""
    columns = whole_row(width)
    return 3 * columns // 4 if columns >= LEAST_TILE and 4 * width <= 3 * columns else columns


def _split(draft: Draft, mask: RowMask, tensors: Sequence[Spec], resident_warps: int = 0) -> tuple[Rows, int]:
    """The tiles and a program's warps. Without `resident_warps`, each tile has a program of its own."""
    first, *others = tensors
    assert first
    chip, tile = draft.chip, _tile_size(first.shape[-1])
    warps = min(max(tile // (32 * ELEMENTS_PER_THREAD), 1), chip.max_warps)
    rows = split_rows(
        first.shape,
        columns=whole_row(first.shape[-1]),
        tile_size=tile,
        index_type=row_index_type(mask, first, *others),
        programs=cdiv(resident_warps, warps) * chip.multiprocessors,
        interpreted=chip.interpreted,
    )
    return rows, warps


def forward(
    draft: Draft,
    mask: RowMask,
    input: TensorSpec,
    residual: Spec,
    parameters: Parameters,
    *,
    eps: float,
    centred: bool,
    output_dtype: torch.dtype,
    total_dtype: torch.dtype | None,
    shrinks: bool,
) -> tuple[TensorSpec, Spec, Spec]:
    """The output, and given `total_dtype` the sum before the norm with each row's mean and inverse deviation.

    `shrinks` lets rows of that sum be stored smaller, for backward's eyes only.
    """
    check_sizes(input.shape[-1], *parameters)
    geometry = row_geometry(mask, input, residual)
    output = empty_rows(draft, output_dtype, input.shape)
    total = moments = None
    if total_dtype:
        total = empty_rows(draft, total_dtype, input.shape)
        moments = empty_rows(draft, arithmetic_type(input.dtype), (*input.shape[:-1], 2))
    rows, warps = _split(draft, mask, (input, residual))
    tensors = (output, total, moments, input, residual, *parameters)
    constants = map(constant, (centred, shrinks and total_dtype == torch.float16, _width_bound(input.shape[-1])))
    arguments = (*tensors, mask.state, mask.scale, eps, rows, *geometry, *constants)
    # Left to fuse products itself, the compiler would round the row sums by where the key comes from.
    draft.launches.append(Launch(dropout_add_norm_kernel, rows.grid, arguments, warps))
    return output, total, moments


def backward(
    draft: Draft,
    mask: RowMask,
    grad: TensorSpec,
    *,
    grad_total: Spec,
    total: TensorSpec,
    moments: TensorSpec,
    weight: TensorSpec,
    centred: bool,
    input_dtype: torch.dtype,
    residual_dtype: torch.dtype | None,
    sums: int,
) -> tuple[TensorSpec, Spec, TensorSpec]:
    """The input's gradient, the residual's, and partial sums of those of the first `sums` parameters."""
    width, loaded = grad.shape[-1], (grad, grad_total, total)
    geometry, (rows, warps) = row_geometry(mask, *loaded), _split(draft, mask, loaded, BACKWARD_WARPS)
    check_sizes(width, weight)
    check_sizes(2 * rows.total, moments)
    grad_input = empty_rows(draft, input_dtype, grad.shape)
    grad_residual = empty_rows(draft, residual_dtype, grad.shape) if residual_dtype else None
    partial_sums = empty_rows(draft, moments.dtype, (sums, rows.groups, width))
    # Half of the shared memory is left for other programs.
    tile_bytes = _tile_size(width) * sum([each.dtype.itemsize for each in loaded if each])
    stages = 1 + min(PREFETCHED_TILES, draft.chip.shared_memory_bytes // 2 // tile_bytes)
    tensors = (grad_input, grad_residual, partial_sums, *loaded, moments, weight)
    arguments = (*tensors, mask.state, mask.scale, rows, *geometry, *map(constant, (centred, sums, stages)))
    draft.launches.append(Launch(dropout_add_norm_backward_kernel, rows.grid, arguments, warps, fuse_products=True))
    return grad_input, grad_residual, partial_sums
