"""Copies an operand that the kernels could not load in wide pieces, so that they need no variant for it."""

import math
from typing import NamedTuple

import torch

from gems_dropout.ops.common.rowwise import empty_rows
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.batches import Matrices, load_tile, matrices, store_tile
from gems_dropout.tiling.indexing import Divisor, divide, divisor, index_type
from gems_dropout.tiling.strides import cdiv, extent, unshared
from gems_dropout.tiling.vectors import MAX_WIDTH

BLOCK = 64


class _Blocks(NamedTuple):
    down: Divisor
    across: Divisor
    size: tl.constexpr
    index_type: tl.constexpr


@triton.jit
def dropout_attention_copy_kernel(copy: Matrices, source: Matrices, blocks: _Blocks) -> None:
    """Bools become a bias, as in SDPA. Otherwise padding becomes 0."""
    rest, across = divide(tl.program_id(0).to(blocks.index_type), blocks.across)
    batch, down = divide(rest, blocks.down)
    row = down * blocks.size + tl.arange(0, blocks.size)[:, None]
    column = across * blocks.size + tl.arange(0, blocks.size)[None, :]
    value = load_tile(source, batch, row, column)
    store_tile(
        copy,
        batch,
        row,
        column,
        widen(value) if value.dtype.is_floating() else tl.where(value != 0, 0.0, -float("inf")),
    )


def has_aligned_rows(tensor: TensorSpec) -> bool:
    """Whether each starts where a wide load can."""
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size > 1]
    is_aligned = not any(each * tensor.dtype.itemsize % ALIGNMENT for each in strides) and not tensor.misalignment
    return is_aligned and tensor.strides[-1] == 1 and tensor.dtype != torch.bool


def is_aligned(tensor: TensorSpec) -> bool:
    return has_aligned_rows(tensor) and tensor.shape[-1] * tensor.dtype.itemsize % ALIGNMENT == 0


def compact(tensor: TensorSpec) -> TensorSpec:
    """Without the repeats of a dimension that has been expanded."""
    return tensor._replace(shape=unshared(tensor.shape, tensor.strides))


def aligned_copy(draft: Draft, source: TensorSpec, dtype: torch.dtype) -> TensorSpec:
    """Of a batch of matrices, with its rows padded."""
    copy = empty_rows(draft, dtype, (*source.shape[:-1], cdiv(source.shape[-1], MAX_WIDTH) * MAX_WIDTH))
    size = 4 * BLOCK if draft.chip.interpreted else BLOCK
    down, across = (cdiv(each, size) for each in copy.shape[-2:])
    reach = index_type(copy.numel, extent(source.shape, source.strides))
    arguments = matrices(copy), matrices(source), _Blocks(divisor(down), divisor(across), constant(size), reach)
    programs = math.prod(copy.shape[:-2]) * down * across
    draft.launches.append(Launch(dropout_attention_copy_kernel, (programs, 1), arguments))
    return copy
