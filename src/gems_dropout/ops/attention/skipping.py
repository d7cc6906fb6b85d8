"""Leaves out the tiles at one end of a kernel's loop that lie beyond the diagonal, or that are wholly masked.

Padding and causal masks put those there. Stock does compute a masked tile, so one that would bring in a NaN stays.
One tile is always left: where a loop may not run, ptxas waits for each of its tensor instructions.
"""

from gems_dropout.ops.attention.logits import Logits, bias_at, keys_of, seen_words
from gems_dropout.ops.attention.statistics import load_statistics
from gems_dropout.ops.attention.tiles import Precision, Tiles, block_of_keys, load_rows, tile_at
from gems_dropout.runtime.floats import widen
from gems_dropout.runtime.language import tl, triton

_TOO_FEW = tl.constexpr(2)  # tiles in a loop, for a search to pay


@triton.jit
def _is_masked(tile: tl.tuple, logits: Logits, tiles: Tiles) -> tl.tensor:
    if logits.seen is not None:
        is_seen = seen_words(tile, logits, tiles) != 0
    else:
        is_seen = (bias_at(tile, logits) != -float("inf")) & (tile[3] < tiles.keys)
    return tl.max(is_seen.to(tl.int32)) == 0


@triton.jit
def _is_finite(value: tl.tensor) -> tl.tensor:
    return tl.sum(widen(value) * 0) == 0


@triton.jit
def key_blocks_seen(
    batch: tl.tensor,
    block: tl.tensor,
    mean: tl.tensor,
    logits: Logits,
    values: tl.tuple,
    tiles: Tiles,
    precision: Precision,
) -> tl.tensor:
    """By a block of queries. Only backward has their `mean`, which any NaN has reached."""
    last_key = (block + 1) * tiles.block_queries - 1 + tiles.diagonal
    count = tl.minimum(tiles.passes, last_key // tiles.block_keys + 1).to(tl.int32)
    if (tiles.block_depth and not logits.keeps_all_tiles) and (logits.bias is not None or logits.seen is not None):
        goes_on = count > _TOO_FEW
        while goes_on:
            goes_on = _is_masked(tile_at(tiles, batch, block, count - 1), logits, tiles)
            if goes_on:
                if mean is None:
                    key = block_of_keys(tiles, count - 1)
                    goes_on = _is_finite(keys_of(logits, batch, key, tiles, precision))
                    goes_on &= _is_finite(load_rows(values, batch, key, tiles.block_width, precision))
                else:
                    goes_on = _is_finite(mean)
            count -= goes_on.to(tl.int32)
            goes_on &= count > 1
    tl.assume(count > 0)
    return count


@triton.jit
def first_block_to_see(
    batch: tl.tensor, key_block: tl.tensor, logits: Logits, means_ptr: tl.tensor, tiles: Tiles
) -> tl.tensor:
    """Of queries. It may keep a tile whose bits were not stored, but then all of its weights are 0."""
    first_query = tl.maximum(key_block * tiles.block_keys - tiles.diagonal, 0)
    first = tl.minimum(first_query // tiles.block_queries, tiles.passes - 1).to(tl.int32)
    if not logits.keeps_all_tiles and (logits.bias is not None or logits.seen is not None):
        goes_on = tiles.passes - first > _TOO_FEW
        while goes_on:
            tile = tile_at(tiles, batch, first, key_block)
            goes_on = _is_masked(tile, logits, tiles) & _is_finite(load_statistics(means_ptr, tile, logits, tiles)[0])
            first += goes_on.to(tl.int32)
            goes_on &= first < tiles.passes - 1
    return first
