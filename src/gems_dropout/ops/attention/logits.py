"""How the kernels get from a tile of scores to the softmax's input, which is here called the logits."""

from typing import NamedTuple

from gems_dropout.ops.attention.tiles import LOG2_E, Precision, Tiles, in_words, load_rows, row_products
from gems_dropout.rng.bit_words import WORD, select, spread
from gems_dropout.runtime.floats import narrow, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.batches import Matrices, load_tile


class Filling(NamedTuple):
    mask: KernelArgument = None  # `Matrices`, or None if nothing is filled in
    fills_if: KernelArgument = None  # the mask's value where the logit is replaced
    is_first: KernelArgument = None  # whether that comes before the biases
    value: KernelArgument = None
    value_ptr: KernelArgument = None


class Logits(NamedTuple):
    """What is None is left out."""

    scores: KernelArgument = None  # `Matrices`, unless they are a product or a backward needs none
    query_rows: KernelArgument = None  # `Matrices`, the factors of that product
    key_rows: KernelArgument = None
    scale: KernelArgument = None
    bias: Matrices | None = None
    second_bias: Matrices | None = None
    seen: Matrices | None = None  # a packed mask, which adds -inf where a bit is clear
    unseen: KernelArgument = None  # With this, that mask puts it in the logit's place.
    filling: Filling = Filling()
    # How many of the scale and the two biases round to the scores' dtype, as stock's do. A sum may then overflow.
    narrow_steps: KernelArgument = None
    is_bias_transposed: KernelArgument = None  # Its rows then stand for the keys.
    is_scale_exact: KernelArgument = None  # as a power of two is, up to 1
    is_ragged: KernelArgument = None  # whether the last tile of given scores may reach beyond the last key
    keeps_all_tiles: KernelArgument = None  # `unseen` is finite, so it has a weight.
    zeroes_empty_rows: KernelArgument = None  # As in SDPA, a query that sees no key gives 0, and not NaN.
    in_base_2: KernelArgument = None  # That spares a product for each score, but would overflow a mask's `finfo.min`.


@triton.jit
def load_at(place: Matrices, tile: tl.tuple) -> tl.tensor:
    return widen(load_tile(place, tile[0], tile[1], tile[3]))


@triton.jit
def bias_at(tile: tl.tuple, logits: Logits) -> tl.tensor:
    return (
        widen(load_tile(logits.bias, tile[0], tile[3], tile[1]))
        if logits.is_bias_transposed
        else load_at(logits.bias, tile)
    )


@triton.jit
def is_filled(tile: tl.tuple, filling: Filling) -> tl.tensor:
    return (load_tile(filling.mask, tile[0], tile[1], tile[3]) != 0) == filling.fills_if


@triton.jit
def _filled(value: tl.tensor, tile: tl.tuple, filling: Filling, IS_FIRST: tl.constexpr) -> tl.tensor:
    if filling.mask is not None:  # noqa: SIM102
        if filling.is_first == IS_FIRST:
            if filling.value_ptr is not None:
                filler = widen(tl.load(filling.value_ptr))
            else:
                filler = tl.full((), filling.value, tl.float32)
            value = tl.where(is_filled(tile, filling), filler, value)
    return value


@triton.jit
def _rounded(value: tl.tensor, logits: Logits, precision: Precision, STEP: tl.constexpr) -> tl.tensor:
    if logits.narrow_steps > STEP:
        DTYPE: tl.constexpr = precision.dtype if logits.scores is None else logits.scores.pointer.dtype.element_ty
        value = widen(narrow(value, DTYPE))
    return value


@triton.jit
def queries_of(logits: Logits, batch: tl.tensor, query: tl.tensor, tiles: Tiles, precision: Precision) -> tl.tensor:
    return load_rows(logits.query_rows, batch, query, tiles.block_depth, precision) if tiles.block_depth else 0


@triton.jit
def keys_of(logits: Logits, batch: tl.tensor, key: tl.tensor, tiles: Tiles, precision: Precision) -> tl.tensor:
    return load_rows(logits.key_rows, batch, key, tiles.block_depth, precision) if tiles.block_depth else 0


@triton.jit
def seen_words(tile: tl.tuple, logits: Logits, tiles: Tiles) -> tl.tensor:
    tile = in_words(tile, tiles)
    return load_tile(logits.seen, tile[0], tile[2], tile[3]).to(tl.uint32, bitcast=True)


@triton.jit
def where_seen(value: tl.tensor, other: tl.tensor, tile: tl.tuple, logits: Logits, tiles: Tiles) -> tl.tensor:
    return select(spread(seen_words(tile, logits, tiles), tiles.keys_first), value, other, tiles.takes_ptx)


@triton.jit
def _plus_mask(value: tl.tensor, tile: tl.tuple, logits: Logits, tiles: Tiles) -> tl.tensor:
    """It is added, as in SDPA, so that a NaN stays."""
    if logits.seen is not None and logits.unseen is None:
        value = where_seen(value, value - float("inf"), tile, logits, tiles)
    return value


@triton.jit
def _bits_below(stop: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Words of bits for a column vector of rows, which are set in the columns before each row's `stop`."""
    count = tl.maximum(stop - tl.arange(0, COLUMNS // WORD)[None, :] * WORD, 0)
    return tl.where(count < WORD, (1 << count.to(tl.uint32) % WORD) - 1, 0xFFFFFFFF)


@triton.jit
def _unless_unseen(value: tl.tensor, tile: tl.tuple, tiles: Tiles) -> tl.tensor:
    """Few tiles meet an edge or the diagonal. Finding those at run time lets all lengths share one kernel.

    Words of bits take fewer registers than an index for each column would.
    """
    last_key_seen = tl.minimum(tile[4] + tiles.diagonal, tiles.keys - 1)
    if (tile[2] + tiles.block_keys - 1 > last_key_seen) | (tile[4] + tiles.block_queries > tiles.queries):
        if tiles.keys_first:
            stop = tl.where(tile[3] < tiles.keys, tiles.queries, 0) - tile[4]
            too_early = _bits_below(tile[3] - tiles.diagonal - tile[4], tiles.block_queries)
            seen = _bits_below(stop, tiles.block_queries) & (too_early ^ 0xFFFFFFFF)
        else:
            stop = tl.where(tile[1] < tiles.queries, tl.minimum(tile[1] + tiles.diagonal + 1, tiles.keys), 0)
            seen = _bits_below(stop - tile[2], tiles.block_keys)
        value = select(spread(seen, False), value, -float("inf"), tiles.takes_ptx)
    return value


@triton.jit
def logits_less(
    top: tl.tensor, tile: tl.tuple, factors: tl.tuple, logits: Logits, tiles: Tiles, precision: Precision
) -> tl.tensor:
    """The logits less `top`, unless that is None, and -inf where there is no key or the query does not see it.

    `factors` has `queries_of` and `keys_of` the tile.
    """
    if tiles.block_depth:
        value = row_products(factors[0], factors[1], tiles, precision)
    else:
        value = load_at(logits.scores, tile)
    if logits.in_base_2:
        scale = tl.full((), logits.scale * LOG2_E, tl.float32)
        if top is None and (logits.seen is None or logits.unseen is not None):
            value *= scale
        else:
            shift = tl.zeros((), tl.float32) if top is None else top * -1
            value = tl.fma(value, scale, _plus_mask(shift, tile, logits, tiles))
    else:
        value = _plus_mask(_through_steps(value, tile, logits, precision), tile, logits, tiles)
        if top is not None:
            value -= top
    if logits.unseen is not None:
        filler = tl.full((), logits.unseen, tl.float32)
        value = where_seen(value, filler if top is None else filler - top, tile, logits, tiles)
    if tiles.block_depth:
        value = _unless_unseen(value, tile, tiles)
    elif logits.is_ragged:
        value = tl.where(tile[3] < logits.scores.columns_in_units * logits.scores.unit, value, -float("inf"))
    return value


@triton.jit
def _through_steps(value: tl.tensor, tile: tl.tuple, logits: Logits, precision: Precision) -> tl.tensor:
    if logits.narrow_steps == 0 and logits.scores is None and logits.bias is not None and logits.filling.mask is None:
        value = tl.fma(value, tl.full((), logits.scale, tl.float32), bias_at(tile, logits))
    else:
        if logits.scale is not None:
            value *= tl.full((), logits.scale, tl.float32)
            if not logits.is_scale_exact:
                value = _rounded(value, logits, precision, 0)
        value = _filled(value, tile, logits.filling, True)
        if logits.bias is not None:
            value = _rounded(value + bias_at(tile, logits), logits, precision, 1)
    if logits.second_bias is not None:
        value = _rounded(value + load_at(logits.second_bias, tile), logits, precision, 2)
    return _filled(value, tile, logits.filling, False)


@triton.jit
def exponential(difference: tl.tensor, logits: Logits) -> tl.tensor:
    return tl.exp2(difference if logits.in_base_2 else difference * LOG2_E)
