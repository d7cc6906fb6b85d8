"""A program takes a block of queries, and goes along the keys."""

from typing import NamedTuple

from gems_dropout.ops.fused.softmax_dropout_matmul.logits import Logits, logits_at
from gems_dropout.ops.fused.softmax_dropout_matmul.tiles import (
    INT16_STEPS,
    Dropout,
    PreciseOutput,
    Precision,
    Tiles,
    as_factor,
    block_of_queries,
    draw_of,
    dropped,
    exponential,
    keys_as_rows,
    own_block,
    plus_product,
    store_per_query,
    tile_at,
)
from gems_dropout.runtime.floats import quotient, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.batches import Matrices, load_tile, store_tile


class Written(NamedTuple):
    """What the kernel writes beside its output. What is None is not wanted."""

    dropped: Matrices | None = None
    undropped: Matrices | None = None
    signed: Matrices | None = None  # the softmax as the product takes it, negative where it is dropped
    tops_ptr: KernelArgument = None  # each row's greatest logit
    inverses_ptr: KernelArgument = None  # the inverse of the sum of its exponentials


@triton.jit
def _finite_top(top: tl.tensor) -> tl.tensor:
    """A row may begin with a whole tile of -inf."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def _taken_in(logit: tl.tensor, top: tl.tensor, total: tl.tensor) -> tuple:
    """The tile's exponentials, the factor for those of earlier tiles, and the new top and total."""
    higher = tl.maximum(top, tl.max(logit, 1, keep_dims=True))
    exponentials, shrinkage = exponential(logit, _finite_top(higher)), exponential(top, _finite_top(higher))
    return exponentials, shrinkage, higher, total * shrinkage + tl.sum(exponentials, 1, keep_dims=True)


@triton.jit
def _store_precisely(
    precise: PreciseOutput, tiles: Tiles, batch: tl.tensor, query: tl.tensor, total: tl.tensor, unit: tl.tensor
) -> None:
    if precise.is_integer:
        # The sum brings in a NaN, which the maximum passes over.
        step = tl.max(tl.abs(total), 1, keep_dims=True) / INT16_STEPS + 0 * tl.sum(total, 1, keep_dims=True)
        total, unit = tl.floor(total / tl.where(step > 0, step, 1.0) + 0.5), unit * step
    store_tile(precise.steps, batch, query, tl.arange(0, tiles.block_width)[None, :], total)
    store_per_query(precise.units_ptr, tiles, batch, query, unit)


@triton.jit
def softmax_dropout_matmul_kernel(
    output: Matrices,
    written: Written,
    precise: PreciseOutput,
    logits: Logits,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    batch, block = own_block(tiles)
    query, feature = block_of_queries(tiles, block), tl.arange(0, tiles.block_width)[None, :]
    top, total = tl.full(query.shape, -float("inf"), tl.float32), tl.zeros(query.shape, tl.float32)
    mixed, scale = (
        tl.zeros((tiles.block_queries, tiles.block_width), tl.float32),
        tl.full((), dropout.scale, tl.float32),
    )
    one, draw = tl.full(query.shape, 1, tl.float32), draw_of(dropout)
    WRITES_WEIGHTS: tl.constexpr = (
        written.dropped is not None or written.undropped is not None
    ) or written.signed is not None

    for key_block in tl.range(tiles.passes, num_stages=tiles.stages):
        tile = tile_at(tiles, batch, query, key_block)
        exponentials, shrinkage, top, total = _taken_in(logits_at(tile, logits), top, total)
        if not WRITES_WEIGHTS:
            kept = as_factor(dropped(exponentials, tile, dropout, draw), precision)
            rows = as_factor(load_tile(values, batch, keys_as_rows(tile), feature), precision)
            mixed = plus_product(mixed * shrinkage, kept, rows, precision)
    top, inverse = _finite_top(top), quotient(one, total)
    unit = inverse

    if WRITES_WEIGHTS:  # They need their row's sum, so they take a second pass.
        rounded_total = tl.zeros(query.shape, tl.float32)
        for key_block in tl.range(tiles.passes, num_stages=tiles.stages):
            tile = tile_at(tiles, batch, query, key_block)
            softmax = exponential(logits_at(tile, logits), top) * inverse
            kept = dropped(softmax, tile, dropout, draw)
            signed = as_factor(kept - softmax, precision)  # `KEPT` is 2.
            rounded_total += tl.sum(tl.abs(widen(signed)), 1, keep_dims=True)
            if written.dropped is not None:
                store_tile(written.dropped, batch, query, tile[3], kept * scale)
            if written.undropped is not None:
                store_tile(written.undropped, batch, query, tile[3], softmax)
            if written.signed is not None:
                store_tile(written.signed, batch, query, tile[3], signed)
            rows = as_factor(load_tile(values, batch, keys_as_rows(tile), feature), precision)
            mixed = plus_product(mixed, as_factor(kept, precision), rows, precision)
        unit = quotient(one, rounded_total)  # Backward needs a true mean, and rounded weights do not sum to 1.

    store_tile(output, batch, query, feature, mixed * (unit * scale))
    if precise.steps is not None:
        _store_precisely(precise, tiles, batch, query, mixed, unit)
    if written.tops_ptr is not None:
        store_per_query(written.tops_ptr, tiles, batch, query, top)
        store_per_query(written.inverses_ptr, tiles, batch, query, inverse)
