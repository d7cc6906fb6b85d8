"""Plans the op's kernels."""

from collections.abc import Sequence

from gems_dropout.ops.common.column_sums import sum_columns
from gems_dropout.ops.common.rowwise import Spec, check_sizes, empty_rows, row_geometry, row_index_type
from gems_dropout.ops.fused.dropout_add_norm.formulas import NormBackward, NormCall
from gems_dropout.ops.fused.dropout_add_norm.kernels import dropout_add_norm_backward_kernel, dropout_add_norm_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Launch, TensorSpec
from gems_dropout.tiling.rows import Rows, split_rows, whole_row
from gems_dropout.tiling.strides import cdiv

MAX_ROW = 16384  # A program holds a whole row in registers.
LEAST_TILE = 4096
ELEMENTS_PER_THREAD = 32
BACKWARD_WARPS = 8  # per multiprocessor
PREFETCHED_TILES = 2
SCRATCH_BYTES = 8192  # of shared memory, for a program's reductions and changes of layout


def _tile_size(width: int) -> int:
    return max(whole_row(width), LEAST_TILE)


def _width_bound(width: int) -> int:
    """In a tile of one row, each of a thread's vectors lies in another quarter. The last may be idle."""
    columns = whole_row(width)
    return 3 * columns // 4 if columns >= LEAST_TILE and 4 * width <= 3 * columns else columns


def _split(draft: Draft, mask: Mask, tensors: Sequence[Spec], resident_warps: int = 0) -> tuple[Rows, int]:
    """The tiles and a program's warps. Without `resident_warps`, each tile has a program of its own."""
    first, *others = tensors
    assert first
    if first.shape[-1] > MAX_ROW:
        raise Declined(f"its rows are wider than the kernel's limit of {MAX_ROW}")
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


def forward(draft: Draft, mask: Mask, call: NormCall[TensorSpec], output: TensorSpec, *kept: Spec) -> None:
    input, parameters = call.input, (call.weight, call.bias, call.input_bias, call.input_scale)
    if arithmetic_type(output.dtype) != arithmetic_type(input.dtype):
        raise Declined("one of its input and its output is fp64, and the other is not")
    check_sizes(input.shape[-1], *parameters)
    geometry, (rows, warps) = row_geometry(mask, input, call.residual), _split(draft, mask, (input, call.residual))
    tensors = (output, *kept, input, call.residual, *parameters)
    constants = map(constant, (call.centred, call.shrinks, _width_bound(input.shape[-1])))
    arguments = (*tensors, mask.state, mask.scale, call.eps, rows, *geometry, *constants)
    # Left to fuse products itself, the compiler would round the row sums by where the key comes from.
    draft.launches.append(Launch(dropout_add_norm_kernel, rows.grid, arguments, warps))


def backward(draft: Draft, mask: Mask, call: NormBackward[TensorSpec], *results: Spec) -> None:
    grad_input, grad_residual, together, *apart = results
    width, loaded = call.grad.shape[-1], (call.grad, call.grad_total, call.total, call.input)
    geometry, (rows, warps) = row_geometry(mask, *loaded), _split(draft, mask, loaded, BACKWARD_WARPS)
    check_sizes(width, call.weight)
    check_sizes(2 * rows.total, call.moments)
    partial_sums = empty_rows(draft, call.moments.dtype, (call.sums, rows.groups, width))
    # Half of the shared memory is left for other programs.
    tile_bytes = _tile_size(width) * sum([each.dtype.itemsize for each in loaded if each])
    stages = 1 + min(PREFETCHED_TILES, (draft.chip.shared_memory_bytes // 2 - SCRATCH_BYTES) // tile_bytes)
    tensors = (grad_input, grad_residual, partial_sums, *loaded, call.moments, call.weight, call.input_scale)
    arguments = (*tensors, mask.state, mask.scale, rows, *geometry, *map(constant, (call.centred, call.sums, stages)))
    draft.launches.append(Launch(dropout_add_norm_backward_kernel, rows.grid, arguments, warps, fuse_products=True))
    if together:
        sum_columns(draft, partial_sums, [together] * call.sums, spacing=width)
    elif any(apart):
        sum_columns(draft, partial_sums, apart[: call.sums])
