"""`norm(dropout(input + input_bias) + residual)` in one pass, and its backward in another."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gems_dropout.ops.rowwise import Operands, Optional, RowMask, packed
from gems_dropout.runtime.device import capacity, max_warps, shared_memory_bytes
from gems_dropout.runtime.floats import choose, quotient, square_root
from gems_dropout.runtime.launch import Launch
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

MAX_ROW = 16384  # A program holds a whole row in registers.
WEIGHT_SUM = tl.constexpr(0)
BIAS_SUM = tl.constexpr(1)
INPUT_BIAS_SUM = tl.constexpr(2)


class Tuning(NamedTuple):
    least_tile: int
    elements_per_thread: int
    warps_per_multiprocessor: int = 0  # 0 gives each tile a program of its own
    prefetched_tiles: int = 0


FORWARD = Tuning(least_tile=4096, elements_per_thread=32)
BACKWARD = Tuning(least_tile=4096, elements_per_thread=32, warps_per_multiprocessor=8, prefetched_tiles=2)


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
    key_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    eps: tl.tensor,
    rows: Rows,
    positions: RowPositions,
    input_layout: RowLayout,
    residual_layout: RowLayout,
    CENTRED: tl.constexpr,
) -> None:
    tile = row_tile(rows, 0)
    row, _, _, valid = tile
    total = load_rows(input_ptr, tile, input_layout)
    if residual_ptr is not None:
        residual = load_rows(residual_ptr, tile, residual_layout)
    tl.debug_barrier()  # Without it the assembler moves the loads after Philox, which then hides none of their wait.
    if input_bias_ptr is not None:
        total += load_parameter(input_bias_ptr, tile, rows)
    if key_ptr is not None:
        total *= choose(keep_rows(key_ptr, state, tile, positions), scale, 0.0, total.dtype)
    if residual_ptr is not None:
        total += residual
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
        tl.store(moments_ptr + 2 * row, mean, row < rows.total)
        tl.store(moments_ptr + 2 * row + 1, inverse_deviation, row < rows.total)

    output = total * inverse_deviation * load_parameter(weight_ptr, tile, rows)
    if bias_ptr is not None:
        output += load_parameter(bias_ptr, tile, rows)
    store_rows(output_ptr, tile, rows, output)


@triton.jit
def dropout_add_norm_backward_kernel(
    grad_input_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_total_ptr: tl.tensor,
    total_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    key_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    rows: Rows,
    positions: RowPositions,
    grad_layout: RowLayout,
    grad_total_layout: RowLayout,
    total_layout: RowLayout,
    CENTRED: tl.constexpr,
    SUMS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = row_tile(rows, 0)
    weight = load_parameter(weight_ptr, columns, rows)
    grad_weight = tl.zeros((rows.block_rows, rows.block_columns), sums_ptr.dtype.element_ty)
    grad_bias, grad_input_bias = grad_weight, grad_weight
    for row_pass in tl.range(rows.passes, num_stages=STAGES):
        tile = row_tile(rows, row_pass)
        row = tile[0]
        grad = load_rows(grad_ptr, tile, grad_layout)
        normed = load_rows(total_ptr, tile, total_layout)
        inverse_deviation = tl.load(moments_ptr + 2 * row + 1, row < rows.total, 0.0)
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
        if key_ptr is not None:
            grad *= choose(keep_rows(key_ptr, state, tile, positions), scale, 0.0, grad.dtype)
        store_rows(grad_input_ptr, tile, rows, grad)
        grad_input_bias += grad

    # The compiler drops the sums that are not stored.
    store_column_sums(sums_ptr, WEIGHT_SUM, columns, rows, grad_weight)
    if SUMS > BIAS_SUM:
        store_column_sums(sums_ptr, BIAS_SUM, columns, rows, grad_bias)
    if SUMS > INPUT_BIAS_SUM:
        store_column_sums(sums_ptr, INPUT_BIAS_SUM, columns, rows, grad_input_bias)


@functools.lru_cache(maxsize=1024)
def _plan(kernel: object, operands: Operands, tuning: Tuning, constants: tuple) -> tuple[Launch, Rows]:
    columns = whole_row(operands.shape[-1])
    tile = max(columns, tuning.least_tile)
    warps = min(max(tile // (32 * tuning.elements_per_thread), 1), max_warps())
    programs = triton.cdiv(tuning.warps_per_multiprocessor, warps) * capacity(operands.device).multiprocessors
    rows = split_rows(operands.shape, columns, tile, operands.index_type(), programs)
    geometry = (rows, *operands.geometry(), *map(tl.constexpr, constants))
    return Launch(kernel, rows.grid, geometry, warps=warps, fuse_products=True), rows


@functools.lru_cache(maxsize=1024)
def _stages(width: int, bytes_per_column: int, device: torch.device) -> int:
    """One more than the tiles to prefetch into shared memory, of which half is left for other programs."""
    tile = max(whole_row(width), BACKWARD.least_tile) * bytes_per_column
    return 1 + min(BACKWARD.prefetched_tiles, shared_memory_bytes(device) // 2 // tile)


class Parameters(NamedTuple):
    weight: torch.Tensor
    bias: Optional
    input_bias: Optional


def forward(
    results: tuple[torch.Tensor, Optional, Optional],
    input: torch.Tensor,
    residual: Optional,
    parameters: Parameters,
    mask: RowMask,
    eps: float,
    centred: bool,
) -> None:
    """Fill `results`: the output, the sum before the norm, and each row's mean and inverse deviation."""
    launch, _ = _plan(dropout_add_norm_kernel, Operands.of(mask, input, residual), FORWARD, (centred,))
    per_column = [packed(parameter, input.shape[-1]) for parameter in parameters]
    launch((*results, input, residual, *per_column, mask.key), (*mask.scalars(), float(eps)))


def backward(
    results: tuple[torch.Tensor, Optional, torch.Tensor],
    grad: torch.Tensor,
    grad_total: Optional,
    saved: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    mask: RowMask,
    centred: bool,
) -> None:
    """Fill `results`: the input's gradient, the residual's, and as many of the parameters' as the third has rows."""
    grad_input, grad_residual, sums = results
    total, moments, weight = saved
    loaded = grad.element_size() + total.element_size() + (0 if grad_total is None else grad_total.element_size())
    constants = (centred, len(sums), _stages(grad.shape[-1], loaded, grad.device))
    launch, rows = _plan(
        dropout_add_norm_backward_kernel, Operands.of(mask, grad, grad_total, total), BACKWARD, constants
    )
    partial_sums = moments.new_empty((len(sums), rows.groups, grad.shape[-1]))
    inputs = (grad, grad_total, total, packed(moments, 2 * rows.total), packed(weight, grad.shape[-1]), mask.key)
    launch((grad_input, grad_residual, partial_sums, *inputs), mask.scalars())
    torch.sum(partial_sums, 1, out=sums)
