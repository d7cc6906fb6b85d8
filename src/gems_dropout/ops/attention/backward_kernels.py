"""The logits' gradient is `softmax * (its gradient - the mean of that under the softmax)`. The means come first.

`Dropout.scale` is left out of both, and applied last. No kernel uses atomics: each sum belongs to one program.
"""

from typing import NamedTuple

from gems_dropout.ops.attention.logits import (
    Logits,
    exponential,
    is_filled,
    keys_of,
    load_at,
    logits_less,
    queries_of,
    where_seen,
)
from gems_dropout.ops.attention.skipping import first_block_to_see, key_blocks_seen
from gems_dropout.ops.attention.statistics import load_statistics, store_statistics
from gems_dropout.ops.attention.tiles import (
    LOG2_E,
    Dropout,
    PreciseOutput,
    Precision,
    Tiles,
    as_factor,
    block_of_keys,
    block_of_queries,
    draw_of,
    dropped,
    load_per_query,
    load_rows,
    own_block,
    own_queries,
    plus_product,
    row_products,
    store_per_query,
    store_rows,
    tile_at,
)
from gems_dropout.runtime.floats import quotient, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.runtime.private.triton_private import loop_bound
from gems_dropout.tiling.batches import Matrices, load_tile, store_tile
from gems_dropout.tiling.indexing import Divisor, Steps, divide, offset_of

_HUGE_LOGIT = tl.constexpr(2.0**22)
_FEW_UNITS = tl.constexpr(2.0**-21)


class Softmax(NamedTuple):
    """It is read from `signed`, or else computed again. The forward's `Written` describes the fields."""

    logits: Logits
    signed: Matrices | None = None
    logsumexp: Matrices | None = None
    tops_ptr: KernelArgument = None
    inverses_ptr: KernelArgument = None


class Incoming(NamedTuple):
    """The gradients of the forward's results."""

    output: Matrices
    weights: Matrices | None
    has_weights: tl.constexpr


class Outgoing(NamedTuple):
    """Each has a matrix for each matrix of scores. What is None is not wanted."""

    scores: Matrices | None
    bias: Matrices | None
    second_bias: Matrices | None
    key_rows: Matrices | None
    value_rows: Matrices | None  # To Triton, `values` is the struct itself.
    needs_logits: tl.constexpr  # whether any of the first four is wanted


class Sharing(NamedTuple):
    """The blocks of queries that share a block of a bias, numbered through all matrices."""

    targets: Divisor  # how many blocks of rows the bias has
    firsts: Steps  # from one of those to the first that shares it
    others: Steps  # from that to the rest
    sharers: int
    query_blocks: Divisor
    sums_rows: tl.constexpr


@triton.jit
def _plus_zeros(value: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) | zeros).to(tl.float32, bitcast=True)


@triton.jit
def _given_softmax(
    tile: tl.tuple,
    zeros: tl.tensor,
    source: Softmax,
    dropout: Dropout,
    draw: tl.tensor,
    tiles: Tiles,
    precision: Precision,
) -> tuple:
    """And what `dropped` makes of it."""
    if source.signed is not None:
        signed = _plus_zeros(load_at(source.signed, tile), zeros)
        softmax, kept = tl.abs(signed), tl.abs(signed) + signed
    else:
        top = tl.where(tile[1] < tiles.queries, load_per_query(source.tops_ptr, tiles, tile[0], tile[1]), float("inf"))
        difference = logits_less(_plus_zeros(top, zeros), tile, (0, 0), source.logits, tiles, precision)
        softmax = exponential(difference, source.logits) * load_per_query(source.inverses_ptr, tiles, tile[0], tile[1])
        kept = dropped(softmax, tile, dropout, draw, tiles)
    return softmax, kept


@triton.jit
def _softmax_and_mean(
    tile: tl.tuple, factors: tl.tuple, means_ptr: tl.tensor, logits: Logits, tiles: Tiles, precision: Precision
) -> tuple:
    """Of a product."""
    AXIS: tl.constexpr = 0 if tiles.keys_first else 1
    statistics = [tl.expand_dims(each, AXIS) for each in load_statistics(means_ptr, tile, logits, tiles)]
    softmax = exponential(logits_less(statistics[1], tile, factors, logits, tiles, precision), logits)
    return softmax if logits.in_base_2 else softmax * statistics[2], statistics[0]


@triton.jit
def _top_from(logsumexp: tl.tensor, logits: Logits) -> tl.tensor:
    if logits.in_base_2:
        logsumexp *= LOG2_E
        # Rounding may have left a huge one so far below its row's logits that their exponentials would overflow.
        logsumexp += tl.where(tl.abs(logsumexp) > _HUGE_LOGIT, tl.abs(logsumexp) * _FEW_UNITS, 0.0)
    return logsumexp


@triton.jit
def _unless_filled(grad: tl.tensor, tile: tl.tuple, logits: Logits, tiles: Tiles, IS_FIRST: tl.constexpr) -> tl.tensor:
    if logits.unseen is not None and not IS_FIRST:
        grad = where_seen(grad, 0.0, tile, logits, tiles)
    if logits.filling.mask is not None:  # noqa: SIM102
        if logits.filling.is_first == IS_FIRST:
            grad = tl.where(is_filled(tile, logits.filling), 0.0, grad)
    return grad


@triton.jit
def _of_scores(grad_logits: tl.tensor, tile: tl.tuple, logits: Logits, tiles: Tiles) -> tl.tensor:
    """Without either scale."""
    return _unless_filled(_unless_filled(grad_logits, tile, logits, tiles, False), tile, logits, tiles, True)


@triton.jit
def _both_scales(dropout: Dropout, logits: Logits) -> tl.tensor:
    scale = tl.full((), dropout.scale, tl.float32)
    if logits.scale is not None:
        scale *= tl.full((), logits.scale, tl.float32)
    return scale


@triton.jit
def dropout_attention_queries_kernel(
    grad_queries: Matrices,
    means_ptr: tl.tensor,
    incoming: Incoming,
    precise: PreciseOutput,
    source: Softmax,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    """A program takes a block of queries. It finds their means, and unless the scores are given their gradient."""
    batch, block = own_queries(tiles)
    query, feature = block_of_queries(tiles, block), tl.arange(0, tiles.block_width)[None, :]
    grad = load_rows(incoming.output, batch, query, tiles.block_width, precision)
    steps = load_tile(precise.steps, batch, query, feature)
    mean = tl.sum(widen(grad) * widen(steps), 1, keep_dims=True)
    if precise.units_ptr is not None:
        mean *= load_per_query(precise.units_ptr, tiles, batch, query)
    else:
        scale = tl.full(query.shape, dropout.scale, tl.float32)
        mean = quotient(mean, tl.where(scale == 0, 1.0, scale))
    total = tl.zeros(query.shape, tl.float32)
    if incoming.has_weights:
        draw, weighted = draw_of(dropout), tl.zeros(query.shape, tl.float32)
        for key_block in tl.range(loop_bound(tiles.passes), num_stages=tiles.stages):
            tile = tile_at(tiles, batch, block, key_block)
            softmax, kept = _given_softmax(tile, 0, source, dropout, draw, tiles, precision)
            weighted += tl.sum(kept * load_at(incoming.weights, tile), 1, keep_dims=True)
            total += tl.sum(softmax, 1, keep_dims=True)
        mean += quotient(weighted, tl.where(query < tiles.queries, total, 1.0))

    if not tiles.block_depth:
        store_per_query(means_ptr, tiles, batch, query, mean)
    else:
        draw, queries = draw_of(dropout), queries_of(source.logits, batch, query, tiles, precision)
        top = _top_from(load_tile(source.logsumexp, batch, query, tl.arange(0, 1)[None, :]), source.logits)
        summed = tl.zeros((tiles.block_queries, tiles.block_depth), tl.float32)
        passes = key_blocks_seen(batch, block, mean, source.logits, values, tiles, precision)
        for key_block in tl.range(loop_bound(passes), num_stages=tiles.stages):
            tile, key = tile_at(tiles, batch, block, key_block), block_of_keys(tiles, key_block)
            keys = keys_of(source.logits, batch, key, tiles, precision)
            softmax = exponential(
                logits_less(top, tile, (queries, keys), source.logits, tiles, precision), source.logits
            )
            if not source.logits.in_base_2:
                total += tl.sum(softmax, 1, keep_dims=True)
            grad_kept = row_products(
                grad, load_rows(values, batch, key, tiles.block_width, precision), tiles, precision
            )
            grad_logits = softmax * (dropped(grad_kept, tile, dropout, draw, tiles) - mean)
            summed = plus_product(
                summed, as_factor(_of_scores(grad_logits, tile, source.logits, tiles), precision), keys, precision
            )
        if source.logits.in_base_2:
            store_statistics(means_ptr, (mean, top), batch, query, tiles)
        else:
            # Beside a mask's `finfo.min` a logsumexp has no digits left for the sum, so that is taken again.
            inverse = quotient(tl.full(query.shape, 1, tl.float32), tl.where(total == 0, 1.0, total))
            store_statistics(means_ptr, (mean, top, inverse), batch, query, tiles)
            summed *= inverse
        store_rows(grad_queries, batch, query, summed * _both_scales(dropout, source.logits))


@triton.jit
def _hand_out(
    grad: tl.tensor, tile: tl.tuple, outgoing: Outgoing, logits: Logits, dropout: Dropout, tiles: Tiles
) -> None:
    grad, scale = _unless_filled(grad, tile, logits, tiles, False), tl.full((), dropout.scale, tl.float32)
    if outgoing.bias is not None:
        store_tile(outgoing.bias, tile[0], tile[1], tile[3], grad * scale)
    if outgoing.second_bias is not None:
        store_tile(outgoing.second_bias, tile[0], tile[1], tile[3], grad * scale)
    if outgoing.scores is not None:
        grad = _unless_filled(grad, tile, logits, tiles, True)
        store_tile(outgoing.scores, tile[0], tile[1], tile[3], grad * _both_scales(dropout, logits))


@triton.jit
def dropout_attention_keys_kernel(
    outgoing: Outgoing,
    incoming: Incoming,
    means_ptr: tl.tensor,
    source: Softmax,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    """A program takes a block of keys and goes along the queries."""
    batch, key_block = own_block(tiles)
    key, draw = block_of_keys(tiles, key_block), draw_of(dropout)
    keys = keys_of(source.logits, batch, key, tiles, precision)
    grad_values = tl.zeros((tiles.block_keys, tiles.block_width), tl.float32)
    grad_keys = tl.zeros((tiles.block_keys, tiles.block_depth), tl.float32) if tiles.block_depth else 0
    if outgoing.needs_logits:
        value_rows = load_rows(values, batch, key, tiles.block_width, precision)
    first = 0
    if tiles.block_depth and outgoing.bias is None:
        first = first_block_to_see(batch, key_block, source.logits, means_ptr, tiles)
    tl.assume(first < tiles.passes)

    for block in tl.range(loop_bound(first), loop_bound(tiles.passes), num_stages=tiles.stages):
        tile, query = tile_at(tiles, batch, block, key_block), block_of_queries(tiles, block)
        grad, zeros = load_rows(incoming.output, batch, query, tiles.block_width, precision), 0
        if tiles.block_depth:
            queries = queries_of(source.logits, batch, query, tiles, precision)
            softmax, mean = _softmax_and_mean(tile, (queries, keys), means_ptr, source.logits, tiles, precision)
            kept = dropped(softmax, tile, dropout, draw, tiles)
        else:
            if outgoing.needs_logits:
                grad_kept = row_products(grad, value_rows, tiles, precision)
                # Triton computes the softmax anew for each layout that takes it, unless it seems to need a product.
                zeros = grad_kept.to(tl.int32, bitcast=True) & tl.minimum(tiles.queries, 0).to(tl.int32)
            softmax, kept = _given_softmax(tile, zeros, source, dropout, draw, tiles, precision)
        if outgoing.value_rows is not None:
            weights = as_factor(kept, precision)
            grad_values = plus_product(grad_values, weights if tiles.keys_first else tl.trans(weights), grad, precision)
        if outgoing.needs_logits:
            if tiles.block_depth:
                grad_kept = row_products(grad, value_rows, tiles, precision)
            else:
                mean = load_per_query(means_ptr, tiles, batch, tile[1])
            grad_logits = tl.fma(kept, grad_kept, softmax * (mean * -1))
            if incoming.has_weights:
                grad_logits += kept * load_at(incoming.weights, tile)
            _hand_out(grad_logits, tile, outgoing, source.logits, dropout, tiles)
            if tiles.block_depth:
                grad_scores = as_factor(_of_scores(grad_logits, tile, source.logits, tiles), precision)
                grad_keys = plus_product(grad_keys, grad_scores, queries, precision)
    if outgoing.value_rows is not None:
        store_rows(outgoing.value_rows, batch, key, grad_values * tl.full((), dropout.scale, tl.float32))
    if tiles.block_depth:
        store_rows(outgoing.key_rows, batch, key, grad_keys * _both_scales(dropout, source.logits))


@triton.jit
def dropout_attention_bias_kernel(
    terms: Matrices,
    sharing: Sharing,
    incoming: Incoming,
    means_ptr: tl.tensor,
    source: Softmax,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    """A program takes a tile of a bias that broadcasts, and goes along `passes` of the tiles that share it."""
    number, key_block = own_block(tiles)
    run, target = divide(number, sharing.targets)
    key, draw = block_of_keys(tiles, key_block), draw_of(dropout)
    summed = tl.zeros((tiles.block_queries, tiles.block_keys), tl.float32)
    first, stop = run * tiles.passes, tl.minimum((run + 1) * tiles.passes, sharing.sharers)
    tl.assume(first < stop)
    for sharer in tl.range(loop_bound(first), loop_bound(stop), num_stages=tiles.stages):
        place = offset_of(target, sharing.firsts) + offset_of(tl.cast(sharer, tiles.index_type), sharing.others)
        batch, block = divide(place, sharing.query_blocks)
        tile = tile_at(tiles, batch, block, key_block)
        queries = queries_of(source.logits, batch, tile[1], tiles, precision)
        factors = queries, keys_of(source.logits, batch, key, tiles, precision)
        softmax, mean = _softmax_and_mean(tile, factors, means_ptr, source.logits, tiles, precision)
        grad = load_rows(incoming.output, batch, tile[1], tiles.block_width, precision)
        grad_kept = row_products(grad, load_rows(values, batch, key, tiles.block_width, precision), tiles, precision)
        difference = dropped(grad_kept, tile, dropout, draw, tiles) - mean
        summed = tl.fma(softmax, _unless_filled(difference, tile, source.logits, tiles, False), summed)
    summed *= tl.full((), dropout.scale, tl.float32)
    if sharing.sums_rows:
        tile = tile_at(tiles, number, 0, key_block)
        store_tile(terms, number, tl.arange(0, 1)[:, None], tile[3], tl.sum(summed, 0, keep_dims=True))
    else:
        matrix, row_block = divide(number, sharing.query_blocks)
        tile = tile_at(tiles, matrix, row_block, key_block)
        store_tile(terms, matrix, tile[1], tile[3], summed)
