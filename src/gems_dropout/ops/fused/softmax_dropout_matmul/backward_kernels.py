"""The logits' gradient is `softmax * (its gradient - the mean of that under the softmax)`. The means come first.

`Dropout.scale` is left out of both, and applied last.
"""

from typing import NamedTuple

from gems_dropout.ops.fused.softmax_dropout_matmul.logits import Logits, is_filled, load_at, logits_at
from gems_dropout.ops.fused.softmax_dropout_matmul.tiles import (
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
    load_per_query,
    own_block,
    plus_product,
    store_per_query,
    tile_at,
)
from gems_dropout.runtime.floats import quotient, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.batches import Matrices, load_tile, store_tile


class Softmax(NamedTuple):
    """It is read from `signed`, or else computed again. The forward's `Written` describes the fields."""

    logits: Logits
    signed: Matrices | None = None
    tops_ptr: KernelArgument = None
    inverses_ptr: KernelArgument = None


class Incoming(NamedTuple):
    """The gradients of the forward's results."""

    output: Matrices
    weights: Matrices | None
    weights_are_dropped: tl.constexpr


class Outgoing(NamedTuple):
    """Each has a matrix for each matrix of scores. What is None is not wanted."""

    scores: Matrices | None
    bias: Matrices | None
    second_bias: Matrices | None
    value_rows: Matrices | None  # To Triton, `values` is the struct itself.
    needs_logits: tl.constexpr  # whether any of the first three is wanted


@triton.jit
def _plus_zeros(value: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    return (value.to(tl.int32, bitcast=True) | zeros).to(tl.float32, bitcast=True)


@triton.jit
def _softmax_at(
    tile: tl.tuple, source: Softmax, dropout: Dropout, draw: tl.tensor, tiles: Tiles, zeros: tl.tensor
) -> tuple:
    """And what `dropped` makes of it."""
    if source.signed is not None:
        signed = _plus_zeros(load_at(source.signed, tile), zeros)
        softmax, kept = tl.abs(signed), tl.abs(signed) + signed
    else:
        top = tl.where(tile[1] < tiles.queries, load_per_query(source.tops_ptr, tiles, tile[0], tile[1]), float("inf"))
        inverse = load_per_query(source.inverses_ptr, tiles, tile[0], tile[1])
        softmax = exponential(logits_at(tile, source.logits), _plus_zeros(top, zeros)) * inverse
        kept = dropped(softmax, tile, dropout, draw)
    return softmax, kept


@triton.jit
def _through_weights(
    tile: tl.tuple, softmax: tl.tensor, kept: tl.tensor, incoming: Incoming, dropout: Dropout
) -> tl.tensor:
    """The softmax times the part of its gradient that comes from the returned weights."""
    if not incoming.weights_are_dropped:
        kept = softmax * tl.full((), 1 / dropout.scale, tl.float32)
    return kept * load_at(incoming.weights, tile)


@triton.jit
def softmax_dropout_matmul_means_kernel(
    means_ptr: tl.tensor,
    incoming: Incoming,
    precise: PreciseOutput,
    source: Softmax,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    batch, block = own_block(tiles)
    query, feature = block_of_queries(tiles, block), tl.arange(0, tiles.block_width)[None, :]
    grad = widen(as_factor(load_tile(incoming.output, batch, query, feature), precision))
    mean = tl.sum(grad * load_tile(precise.steps, batch, query, feature).to(tl.float32), 1, keep_dims=True)
    mean *= load_per_query(precise.units_ptr, tiles, batch, query)
    if incoming.weights is not None:
        draw = draw_of(dropout)
        weighted, total = tl.zeros(query.shape, tl.float32), tl.zeros(query.shape, tl.float32)
        for key_block in tl.range(tiles.passes, num_stages=tiles.stages):
            tile = tile_at(tiles, batch, query, key_block)
            softmax, kept = _softmax_at(tile, source, dropout, draw, tiles, 0)
            weighted += tl.sum(_through_weights(tile, softmax, kept, incoming, dropout), 1, keep_dims=True)
            total += tl.sum(softmax, 1, keep_dims=True)
        mean += quotient(weighted, tl.where(query < tiles.queries, total, 1.0))
    store_per_query(means_ptr, tiles, batch, query, mean)


@triton.jit
def _unless_filled(grad: tl.tensor, tile: tl.tuple, logits: Logits, IS_FIRST: tl.constexpr) -> tl.tensor:
    if logits.filling.mask is not None:  # noqa: SIM102
        if logits.filling.is_first == IS_FIRST:
            grad = tl.where(is_filled(tile, logits.filling), 0.0, grad)
    return grad


@triton.jit
def _hand_out(grad: tl.tensor, tile: tl.tuple, outgoing: Outgoing, logits: Logits, scale: tl.tensor) -> None:
    grad = _unless_filled(grad, tile, logits, False)
    if outgoing.bias is not None:
        store_tile(outgoing.bias, tile[0], tile[1], tile[3], grad * scale)
    if outgoing.second_bias is not None:
        store_tile(outgoing.second_bias, tile[0], tile[1], tile[3], grad * scale)
    if outgoing.scores is not None:
        if logits.scale is not None:
            scale *= tl.full((), logits.scale, tl.float32)
        store_tile(outgoing.scores, tile[0], tile[1], tile[3], _unless_filled(grad, tile, logits, True) * scale)


@triton.jit
def softmax_dropout_matmul_backward_kernel(
    outgoing: Outgoing,
    incoming: Incoming,
    means_ptr: tl.tensor,
    source: Softmax,
    values: Matrices,
    dropout: Dropout,
    tiles: Tiles,
    precision: Precision,
) -> None:
    """A program takes a block of keys and goes along the queries, so the values' gradient needs no atomics."""
    batch, key_block = own_block(tiles)
    key = keys_as_rows(tile_at(tiles, batch, block_of_queries(tiles, 0), key_block))
    feature, scale = tl.arange(0, tiles.block_width)[None, :], tl.full((), dropout.scale, tl.float32)
    grad_values = tl.zeros((tiles.block_keys, tiles.block_width), tl.float32)
    draw = draw_of(dropout)
    if outgoing.needs_logits:
        columns = tl.trans(as_factor(load_tile(values, batch, key, feature), precision))

    for block in tl.range(tiles.passes, num_stages=tiles.stages):
        tile = tile_at(tiles, batch, block_of_queries(tiles, block), key_block)
        grad, zeros = as_factor(load_tile(incoming.output, batch, tile[1], feature), precision), 0
        if outgoing.needs_logits:
            grad_kept = tl.zeros((tiles.block_queries, tiles.block_keys), tl.float32)
            grad_kept = plus_product(grad_kept, grad, columns, precision)
            # Triton computes the softmax anew for each layout that takes it, unless it seems to depend on a product.
            zeros = grad_kept.to(tl.int32, bitcast=True) & tl.minimum(tiles.queries, 0).to(tl.int32)
        softmax, kept = _softmax_at(tile, source, dropout, draw, tiles, zeros)
        if outgoing.value_rows is not None:
            grad_values = plus_product(grad_values, tl.trans(as_factor(kept, precision)), grad, precision)
        if outgoing.needs_logits:
            grad_logits = tl.fma(kept, grad_kept, softmax * -load_per_query(means_ptr, tiles, batch, tile[1]))
            if incoming.weights is not None:
                grad_logits += _through_weights(tile, softmax, kept, incoming, dropout)
            _hand_out(grad_logits, tile, outgoing, source.logits, scale)
    if outgoing.value_rows is not None:
        store_tile(outgoing.value_rows, batch, key, feature, grad_values * scale)
