"""`dropout(activation(input + bias)) + residual` in one pass, and its backward in another."""

import functools

import torch
import triton
import triton.language as tl

from gems_dropout.ops.activations import activate
from gems_dropout.ops.rowwise import Operands, Optional, RowMask, packed
from gems_dropout.runtime.device import INTERPRETED, capacity
from gems_dropout.runtime.floats import arithmetic_type, choose
from gems_dropout.runtime.launch import ALIGNMENT, Launch
from gems_dropout.streams.mask import State
from gems_dropout.streams.portable import RowPositions, keep_rows
from gems_dropout.tiling.rows import (
    RowLayout,
    Rows,
    load_parameter,
    load_rows,
    row_tile,
    split_rows,
    store_column_sums,
    store_rows,
    whole_row,
)
from gems_dropout.tiling.vectors import PROGRAM_THREADS

FORWARD_VECTORS = 2  # per thread
BACKWARD_VECTORS = 2
BACKWARD_PROGRAMS = 32  # per multiprocessor, where they sum the bias's gradient


@triton.jit
def fused_dropout_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    key_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: RowPositions,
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
    if key_ptr is not None:
        value *= choose(keep_rows(key_ptr, state, tile, positions), scale, 0.0, value.dtype)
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
    key_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: RowPositions,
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
        if key_ptr is not None:
            grad *= choose(keep_rows(key_ptr, state, tile, positions), scale, 0.0, grad.dtype)
        store_rows(grad_input_ptr, tile, rows, grad)
        if sums_ptr is not None:
            grad_bias += grad
    if sums_ptr is not None:
        store_column_sums(sums_ptr, 0, columns, rows, grad_bias)


def _columns(width: int, vector: int) -> int:
    """The tile width that wastes the fewest lanes, up to one vector for each thread."""
    widest = min(whole_row(width), vector * PROGRAM_THREADS)
    choices = [widest] if INTERPRETED else [widest, max(widest // 2, 4), max(widest // 4, 4)]
    return min(choices, key=lambda columns: -width % columns)


@functools.lru_cache(maxsize=1024)
def _plan(kernel: object, operands: Operands, activation: str, vectors: int, sharing: int) -> tuple[Launch, Rows]:
    vector = ALIGNMENT // operands.itemsize
    columns, programs = (_columns(operands.shape[-1], vector), sharing * capacity(operands.device).multiprocessors)
    rows = split_rows(operands.shape, columns, vectors * vector * PROGRAM_THREADS, operands.index_type(), programs)
    geometry = (rows, *operands.geometry(), tl.constexpr(activation))
    # Without an activation, unfused products make the result equal the plain operations' bit for bit.
    return Launch(kernel, rows.grid, geometry, fuse_products=bool(activation)), rows


def forward(
    output: torch.Tensor, input: torch.Tensor, bias: Optional, residual: Optional, mask: RowMask, activation: str
) -> None:
    launch, _ = _plan(fused_dropout_kernel, Operands.of(mask, input, residual), activation, FORWARD_VECTORS, 0)
    tensors = (output, input, packed(bias, input.shape[-1]), residual, mask.key)
    launch(tensors, mask.scalars())


def backward(
    grad_input: torch.Tensor,
    grad_bias: Optional,
    grad: torch.Tensor,
    input: Optional,
    bias: Optional,
    mask: RowMask,
    activation: str,
) -> None:
    """Fill `grad_input`, and `grad_bias` with its column sums."""
    operands, width = Operands.of(mask, grad, input), grad.shape[-1]
    sharing = 0 if grad_bias is None else BACKWARD_PROGRAMS
    launch, rows = _plan(fused_dropout_backward_kernel, operands, activation, BACKWARD_VECTORS, sharing)
    sums = None if grad_bias is None else grad.new_empty((rows.groups, width), dtype=arithmetic_type(grad.dtype))
    launch((grad_input, sums, grad, input, packed(bias, width), mask.key), mask.scalars())
    if sums is not None:
        torch.sum(sums, 0, out=grad_bias)
