"""A program takes a block of queries, and goes along the keys."""

from typing import NamedTuple

from gems_dropout.ops.attention.logits import Logits, exponential, keys_of, logits_less, queries_of
from gems_dropout.ops.attention.skipping import key_blocks_seen
from gems_dropout.ops.attention.tiles import (
    INT16_STEPS,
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
    load_rows,
    own_queries,
    plus_product,
    store_per_query,
    store_rows,
    tile_at,
)
from gems_dropout.runtime.floats import quotient, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.runtime.private.triton_private import loop_bound
from gems_dropout.tiling.batches import Matrices, store_tile


class Written(NamedTuple):
    """What the kernel writes beside its output. What is None is not wanted."""

    dropped: Matrices | None = None
    signed: Matrices | None = None  # the softmax as the product takes it, negative where it is dropped
    logsumexp: Matrices | None = None  # as SDPA's: 0 for a query that sees no key, and inf in its padding
    tops_ptr: KernelArgument = None  # each row's greatest logit
    inverses_ptr: KernelArgument = None  # the inverse of the sum of its exponentials


@triton.jit
def _finite_top(top: tl.tensor) -> tl.tensor:
    """A row may begin with a whole tile of -inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def _taken_in(logit: tl.tensor, top: tl.tensor, total: tl.tensor, logits: Logits) -> tuple:
    """The tile's exponentials, the factor for those of earlier tiles, and the new top and total."""
    higher = tl.maximum(top, tl.max(logit, 1, keep_dims=True))
    exponentials = exponential(logit - _finite_top(higher), logits)
    shrinkage = exponential(top - _finite_top(higher), logits)
    return exponentials, shrinkage, higher, total * shrinkage + tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _store_precisely(
    precise: PreciseOutput, tiles: Tiles, batch: tl.tensor, query: tl.tensor, total: tl.tensor, unit: tl.tensor
) -> None:
    if precise.is_integer:
        # The sum brings in a NaN, which the maximum passes over.
        step = tl.max(tl.abs(total), 1, keep_dims=True) / INT16_STEPS + 0 * tl.sum(total, 1, keep_dims=True)
        total, unit = tl.floor(total / tl.where(step > 0, step, 1.0) + 0.5), unit * step
    store_rows(precise.steps, batch, query, total)
    store_per_query(precise.units_ptr, tiles, batch, query, unit)


@triton.jit
def dropout_attention_kernel(
    output: Matrices,
    written: Written,
    precise: PreciseOutput,
    logits: Logits,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    batch, block = own_queries(tiles)
    query = block_of_queries(tiles, block)
    top, total = tl.full(query.shape, -float("inf"), tl.float32), tl.zeros(query.shape, tl.float32)
    mixed = tl.zeros((tiles.block_queries, tiles.block_width), tl.float32)
    one, scale, draw = tl.full(query.shape, 1, tl.float32), tl.full((), dropout.scale, tl.float32), draw_of(dropout)
    passes = key_blocks_seen(batch, block, None, logits, values, tiles, precision)
    queries = queries_of(logits, batch, query, tiles, precision)
    WRITES_WEIGHTS: tl.constexpr = written.dropped is not None or written.signed is not None

    for key_block in tl.range(loop_bound(passes), num_stages=tiles.stages):
        tile, key = tile_at(tiles, batch, block, key_block), block_of_keys(tiles, key_block)
        factors = queries, keys_of(logits, batch, key, tiles, precision)
        logit = logits_less(None, tile, factors, logits, tiles, precision)
        exponentials, shrinkage, top, total = _taken_in(logit, top, total, logits)
        if not WRITES_WEIGHTS:
            kept = as_factor(dropped(exponentials, tile, dropout, draw, tiles), precision)
            rows = load_rows(values, batch, key, tiles.block_width, precision)
            mixed = plus_product(mixed * shrinkage, kept, rows, precision)
    if logits.zeroes_empty_rows:
        total = tl.where(total == 0, 1.0, total)
    top, inverse = _finite_top(top), quotient(one, total)
    unit = inverse

    if WRITES_WEIGHTS:  # They need their row's sum, so they take a second pass.
        rounded_total = tl.zeros(query.shape, tl.float32)
        for key_block in tl.range(loop_bound(tiles.passes), num_stages=tiles.stages):
            tile, key = tile_at(tiles, batch, block, key_block), block_of_keys(tiles, key_block)
            factors = queries, keys_of(logits, batch, key, tiles, precision)
            softmax = exponential(logits_less(top, tile, factors, logits, tiles, precision), logits) * inverse
            kept = dropped(softmax, tile, dropout, draw, tiles)
            if not tiles.block_depth:
                signed = as_factor(kept - softmax, precision)  # `KEPT` is 2.
                rounded_total += tl.sum(tl.abs(widen(signed)), 1, keep_dims=True)
            if written.dropped is not None:
                store_tile(written.dropped, batch, query, tile[3], kept * scale)
            if written.signed is not None:
                store_tile(written.signed, batch, query, tile[3], signed)
            rows = load_rows(values, batch, key, tiles.block_width, precision)
            mixed = plus_product(mixed, as_factor(kept, precision), rows, precision)
        # Backward needs a true mean, and the rounded weights that it may read do not sum to 1.
        unit = one if tiles.block_depth else quotient(one, rounded_total)

    store_rows(output, batch, query, mixed * (unit * scale))
    if precise.units_ptr is not None:
        _store_precisely(precise, tiles, batch, query, mixed, unit)
    if written.logsumexp is not None:
        logsumexp = (top + tl.log2(total)) * (1 / LOG2_E) if logits.in_base_2 else top + tl.log(total)
        store_rows(written.logsumexp, batch, query, tl.where(query < tiles.queries, logsumexp, float("inf")))
    if written.tops_ptr is not None:
        store_per_query(written.tops_ptr, tiles, batch, query, top)
        store_per_query(written.inverses_ptr, tiles, batch, query, inverse)
