"""Tensors as matrices in a plan: views where the strides allow, and otherwise copies."""

import math

import torch

from gems_dropout.ops.common.rowwise import empty_rows, streaming_rows
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import AtenCall, Draft, Launch, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.rows import RowLayout, Rows, load_rows, row_layout, row_runs, row_tile, store_rows
from gems_dropout.tiling.strides import extent


@triton.jit
def dropout_copy_kernel(output_ptr: tl.tensor, source_ptr: tl.tensor, rows: Rows, source_layout: RowLayout) -> None:
    tile = row_tile(rows, 0)
    store_rows(output_ptr, tile, rows, load_rows(source_ptr, tile, source_layout))


def copy_into(draft: Draft, output: TensorSpec, source: TensorSpec) -> TensorSpec:
    """Into a row-major tensor. The host launches a kernel of ours in a fraction of the time of `copy_`."""
    rows = streaming_rows(draft, source, index_type(source.numel, extent(source.shape, source.strides)))
    arguments = (output, source, rows, row_layout(source.shape, source.strides))
    draft.launches.append(Launch(dropout_copy_kernel, rows.grid, arguments))
    return output


def _viewed(tensor: TensorSpec) -> TensorSpec | None:
    """With contiguous rows or contiguous columns, which do not overlap."""
    rows, width = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    first, *others = row_runs(tensor.shape, tensor.strides)
    row_stride, column_stride = first.stride if rows > 1 else width, tensor.strides[-1] if width > 1 else 1
    is_regular = (column_stride == 1 and row_stride >= width) or (row_stride == 1 and column_stride >= rows)
    return (
        tensor._replace(shape=(rows, width), strides=(row_stride, column_stride)) if is_regular and not others else None
    )


def matrix(draft: Draft, tensor: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    """A row for each of the tensor's. A row-major tensor of that dtype is never copied."""
    dtype = dtype or tensor.dtype
    view = _viewed(tensor) if tensor.dtype == dtype else None
    return view or matrix(draft, copy_into(draft, empty_rows(draft, dtype, tensor.shape), tensor))


def vector(draft: Draft, tensor: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Contiguous, from a tensor of one dimension."""
    is_ready = tensor.dtype == dtype and tensor.strides == (1,)
    return tensor if is_ready else copy_into(draft, empty_rows(draft, dtype, tensor.shape), tensor)


def transposed(view: TensorSpec) -> TensorSpec:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def sum_rows(draft: Draft, output: TensorSpec, view: TensorSpec) -> None:
    draft.launches.append(AtenCall("sum", "IntList_out", {"self": view, "dim": [0], "out": output}))
