"""What the kernels of both directions share.

A struct that holds another has a constant after it. Otherwise Triton 3.6 forgets the inner one's constants at a loop.
"""

from typing import NamedTuple

from gems_dropout.ops.common.product_kernels import product_by_terms
from gems_dropout.rng.bit_words import KEPT, keep_tile
from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import add_product, factor
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.indexing import Divisor, divide

_LOG2_E = tl.constexpr(1.4426950408889634)
INT16_STEPS = tl.constexpr(32000)


class Tiles(NamedTuple):
    """A program takes one block along one axis of one matrix, and goes along the other axis in `passes` passes."""

    queries: int
    block_queries: tl.constexpr
    block_keys: tl.constexpr
    block_width: tl.constexpr
    blocks: Divisor
    passes: int | tl.constexpr
    stages: tl.constexpr
    index_type: tl.constexpr


class Precision(NamedTuple):
    """Of the products."""

    dtype: tl.constexpr
    tf32: tl.constexpr
    by_terms: tl.constexpr


class Dropout(NamedTuple):
    state: State
    words: KernelArgument  # `BitWords`, or None if nothing is drawn
    scale: KernelArgument  # over `KEPT`
    draws: tl.constexpr


class PreciseOutput(NamedTuple):
    """The output without `Dropout.scale`, as `steps * unit` with a unit for each row.

    Backward subtracts its product with the gradient from numbers that may be nearly equal to that. bf16 is too
    coarse for that. An int16 is not, and being a copy it lets the program write the real output.
    """

    steps: KernelArgument  # `Matrices`, or None if backward needs none
    units_ptr: KernelArgument
    is_integer: tl.constexpr


@triton.jit
def own_block(tiles: Tiles) -> tuple:
    """The program's matrix and block."""
    batch, block = divide(tl.program_id(0), tiles.blocks)
    return batch.to(tiles.index_type), block.to(tiles.index_type)


@triton.jit
def block_of_queries(tiles: Tiles, block: tl.tensor) -> tl.tensor:
    return tl.cast(block, tiles.index_type) * tiles.block_queries + tl.arange(0, tiles.block_queries)[:, None]


@triton.jit
def tile_at(tiles: Tiles, batch: tl.tensor, query: tl.tensor, key_block: tl.tensor) -> tuple:
    first_key = tl.cast(key_block, tiles.index_type) * tiles.block_keys
    return batch, query, first_key, first_key + tl.arange(0, tiles.block_keys)[None, :]


@triton.jit
def keys_as_rows(tile: tl.tuple) -> tl.tensor:
    return tile[2] + tl.arange(0, tile[3].shape[1])[:, None]


@triton.jit
def load_per_query(pointer: tl.tensor, tiles: Tiles, batch: tl.tensor, query: tl.tensor) -> tl.tensor:
    return tl.load(pointer + batch * tiles.queries + query, query < tiles.queries, 0.0)


@triton.jit
def store_per_query(pointer: tl.tensor, tiles: Tiles, batch: tl.tensor, query: tl.tensor, value: tl.tensor) -> None:
    tl.store(pointer + batch * tiles.queries + query, value, query < tiles.queries)


@triton.jit
def exponential(logit: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Subtracting comes first, since a mask's `finfo.min` would overflow."""
    return tl.exp2((logit - top) * _LOG2_E)


@triton.jit
def draw_of(dropout: Dropout) -> tl.tensor:
    return dropout.words.draw_of(dropout.state) if dropout.draws else 0


@triton.jit
def dropped(value: tl.tensor, tile: tl.tuple, dropout: Dropout, draw: tl.tensor) -> tl.tensor:
    """Without `dropout.scale`. As in stock, a NaN stays."""
    return value * (keep_tile(dropout.state, draw, dropout.words, tile) if dropout.draws else KEPT)


@triton.jit
def as_factor(value: tl.tensor, precision: Precision) -> tl.tensor:
    return factor(value, precision.dtype, precision.tf32)


@triton.jit
def plus_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, precision: Precision) -> tl.tensor:
    if precision.by_terms:
        total += product_by_terms(left, right, 3, 3)
    else:
        total = add_product(total, left, right, precision.tf32)
    return total
