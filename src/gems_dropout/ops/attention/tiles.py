"""What the kernels of both directions share.

A tile is `(batch, query, first_key, key, first_query)`. `query` is a column vector and `key` a row vector, or with
`Tiles.keys_first` the other way round.

A struct that holds another has a constant after it. Otherwise Triton 3.6 forgets the inner one's constants at a loop.
"""

from typing import NamedTuple

from gems_dropout.ops.common.product_kernels import product_by_terms
from gems_dropout.rng.bit_words import KEPT, WORD, as_factors, select, spread
from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import add_product, factor
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.batches import load_tile, store_tile
from gems_dropout.tiling.indexing import Divisor, divide

LOG2_E = tl.constexpr(1.4426950408889634)
INT16_STEPS = tl.constexpr(32000)


class Tiles(NamedTuple):
    """A program takes one block along one axis of one matrix, and goes along the other axis in `passes` passes."""

    queries: int
    keys: int
    diagonal: int  # Query `i` sees the keys up to `i + diagonal`.
    block_queries: tl.constexpr
    block_keys: tl.constexpr
    block_width: tl.constexpr  # for the values' head dimension
    block_depth: tl.constexpr  # for that of the queries and keys, or 0 if the scores are given
    keys_first: tl.constexpr
    takes_ptx: tl.constexpr
    blocks: Divisor
    passes: int
    stages: tl.constexpr
    index_type: tl.constexpr


class Precision(NamedTuple):
    """Of the products."""

    dtype: tl.constexpr
    tf32: tl.constexpr
    by_terms: tl.constexpr


class Dropout(NamedTuple):
    state: State
    stream: KernelArgument  # its struct for `bit_words.py`, if the kernel draws
    stored: KernelArgument  # `Matrices` of words by queries, which a kernel writes if it draws, and else reads
    scale: KernelArgument  # over `KEPT` if the scores are given
    draws: tl.constexpr


class PreciseOutput(NamedTuple):
    """The output without `Dropout.scale`, as `steps * unit` with a unit for each row.

    Backward subtracts its product with the gradient from numbers that may be nearly equal to that. bf16 is too
    coarse for that. An int16 is not, and being a copy it lets the program write the real output.
    """

    steps: KernelArgument  # `Matrices`, or None if backward needs none
    units_ptr: KernelArgument  # None if `steps` is the real output
    is_integer: tl.constexpr


@triton.jit
def own_block(tiles: Tiles) -> tuple:
    """The program's matrix and block."""
    batch, block = divide(tl.program_id(0), tiles.blocks)
    return batch.to(tiles.index_type), block.to(tiles.index_type)


@triton.jit
def own_queries(tiles: Tiles) -> tuple:
    """Like `own_block`. Later queries go first, since they may see more keys."""
    batch, block = own_block(tiles)
    return batch, tiles.blocks.value - 1 - block if tiles.block_depth else block


@triton.jit
def block_of_queries(tiles: Tiles, block: tl.tensor) -> tl.tensor:
    return tl.cast(block, tiles.index_type) * tiles.block_queries + tl.arange(0, tiles.block_queries)[:, None]


@triton.jit
def block_of_keys(tiles: Tiles, block: tl.tensor) -> tl.tensor:
    """As a column vector."""
    return tl.cast(block, tiles.index_type) * tiles.block_keys + tl.arange(0, tiles.block_keys)[:, None]


@triton.jit
def tile_at(tiles: Tiles, batch: tl.tensor, query_block: tl.tensor, key_block: tl.tensor) -> tuple:
    first_query = tl.cast(query_block, tiles.index_type) * tiles.block_queries
    first_key = tl.cast(key_block, tiles.index_type) * tiles.block_keys
    query, key = first_query + tl.arange(0, tiles.block_queries), first_key + tl.arange(0, tiles.block_keys)
    if tiles.keys_first:
        tile = batch, query[None, :], first_key, key[:, None], first_query
    else:
        tile = batch, query[:, None], first_key, key[None, :], first_query
    return tile


@triton.jit
def load_per_query(pointer: tl.tensor, tiles: Tiles, batch: tl.tensor, query: tl.tensor) -> tl.tensor:
    return tl.load(pointer + batch * tiles.queries + query, query < tiles.queries, 0.0)


@triton.jit
def store_per_query(pointer: tl.tensor, tiles: Tiles, batch: tl.tensor, query: tl.tensor, value: tl.tensor) -> None:
    tl.store(pointer + batch * tiles.queries + query, value, query < tiles.queries)


@triton.jit
def draw_of(dropout: Dropout) -> tl.tensor:
    return dropout.stream.draw_of(dropout.state) if dropout.draws else 0


@triton.jit
def in_words(tile: tl.tuple, tiles: Tiles) -> tuple:
    """As `bit_words.py` takes it."""
    query = tile[4] + tl.arange(0, tiles.block_queries)[:, None]
    return tile[0], tile[4], query, tile[2] // WORD + tl.arange(0, tiles.block_keys // WORD)[None, :]


@triton.jit
def _words_of(tile: tl.tuple, dropout: Dropout, draw: tl.tensor) -> tl.tensor:
    if dropout.draws:
        words = dropout.stream.words_at(dropout.state, draw, dropout.stream, tile)
        if dropout.stored is not None:
            store_tile(dropout.stored, tile[0], tile[3], tile[2], words)
    else:
        words = load_tile(dropout.stored, tile[0], tile[3], tile[2]).to(tl.uint32, bitcast=True)
    return words


@triton.jit
def dropped(value: tl.tensor, tile: tl.tuple, dropout: Dropout, draw: tl.tensor, tiles: Tiles) -> tl.tensor:
    """Without `dropout.scale`. Given scores are multiplied as stock's are, so that a NaN stays."""
    tile = in_words(tile, tiles)
    if not tiles.block_depth:
        value *= as_factors(_words_of(tile, dropout, draw)) if dropout.draws else KEPT
    elif dropout.draws and dropout.stored is None and not tiles.keys_first and dropout.stream.spread_at is not None:
        value = select(dropout.stream.spread_at(dropout.state, draw, dropout.stream, tile), value, 0.0, tiles.takes_ptx)
    elif dropout.draws or dropout.stored is not None:
        value = select(spread(_words_of(tile, dropout, draw), tiles.keys_first), value, 0.0, tiles.takes_ptx)
    return value


@triton.jit
def as_factor(value: tl.tensor, precision: Precision) -> tl.tensor:
    return factor(value, precision.dtype, precision.tf32)


@triton.jit
def load_rows(
    place: tl.tuple, batch: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, precision: Precision
) -> tl.tensor:
    """Whole ones, as a factor."""
    return as_factor(load_tile(place, batch, row, tl.arange(0, WIDTH)[None, :]), precision)


@triton.jit
def store_rows(place: tl.tuple, batch: tl.tensor, row: tl.tensor, value: tl.tensor) -> None:
    store_tile(place, batch, row, tl.arange(0, value.shape[1])[None, :], value)


@triton.jit
def plus_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, precision: Precision) -> tl.tensor:
    if precision.by_terms:
        total += product_by_terms(left, right, 3, 3)
    else:
        total = add_product(total, left, right, precision.tf32)
    return total


@triton.jit
def row_products(of_queries: tl.tensor, of_keys: tl.tensor, tiles: Tiles, precision: Precision) -> tl.tensor:
    """A tile of the dot products of a row for each query with a row for each key."""
    left, right = (of_keys, of_queries) if tiles.keys_first else (of_queries, of_keys)
    return plus_product(tl.zeros((left.shape[0], right.shape[0]), tl.float32), left, tl.trans(right), precision)
