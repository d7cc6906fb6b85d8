"""Copies an operand that the kernels could not load in wide pieces, so that they need no variant for it.

A bool mask is packed: each int32 of a row has the bits of 32 keys, the first in its lowest.
"""

import math
from typing import NamedTuple

import torch

from gems_dropout.ops.common.rowwise import empty_rows
from gems_dropout.rng.bit_words import WORD
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.batches import Matrices, load_tile, matrices, store_tile
from gems_dropout.tiling.indexing import Divisor, divide, divisor, index_type
from gems_dropout.tiling.strides import cdiv, extent, unshared
from gems_dropout.tiling.vectors import MAX_WIDTH

BLOCK = 64
PACKED = torch.int32


class _Blocks(NamedTuple):
    down: Divisor
    across: Divisor
    rows: tl.constexpr
    columns: tl.constexpr  # of the copy
    index_type: tl.constexpr


@triton.jit
def dropout_attention_copy_kernel(copy: Matrices, source: Matrices, blocks: _Blocks) -> None:
    """Padding becomes 0."""
    rest, across = divide(tl.program_id(0).to(blocks.index_type), blocks.across)
    batch, down = divide(rest, blocks.down)
    row = down * blocks.rows + tl.arange(0, blocks.rows)[:, None]
    column = across * blocks.columns + tl.arange(0, blocks.columns)[None, :]
    if copy.pointer.dtype.element_ty.is_floating():
        value = widen(load_tile(source, batch, row, column))
    else:
        key = across * blocks.columns * WORD + tl.arange(0, blocks.columns * WORD)[None, :]
        bits = tl.reshape((load_tile(source, batch, row, key) != 0).to(tl.uint32), (blocks.rows, blocks.columns, WORD))
        value = tl.sum(bits << tl.arange(0, WORD).to(tl.uint32)[None, None, :], 2)
    store_tile(copy, batch, row, column, value)


def unpacked(words: torch.Tensor, keys: int) -> torch.Tensor:
    return ((words[..., None] >> torch.arange(WORD.value, device=words.device)) & 1).flatten(-2)[..., :keys] != 0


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


def aligned_copy(draft: Draft, source: TensorSpec) -> TensorSpec:
    """Of a batch of matrices, with its rows padded."""
    dtype, entries = source.dtype, source.shape[-1]
    rows = columns = 4 * BLOCK if draft.chip.interpreted else BLOCK
    if dtype == torch.bool:
        dtype, entries, rows, columns = PACKED, cdiv(entries, WORD.value), rows // 2, MAX_WIDTH
    copy = empty_rows(draft, dtype, (*source.shape[:-1], cdiv(entries, MAX_WIDTH) * MAX_WIDTH))
    down, across = cdiv(copy.shape[-2], rows), cdiv(copy.shape[-1], columns)
    reach = index_type(copy.numel, extent(source.shape, source.strides))
    blocks = _Blocks(divisor(down), divisor(across), constant(rows), constant(columns), reach)
    grid = (math.prod(copy.shape[:-2]) * down * across, 1)
    draft.launches.append(Launch(dropout_attention_copy_kernel, grid, (matrices(copy), matrices(source), blocks)))
    return copy
