"""Either stream's mask for a tile that goes into a matrix product.

A product spreads a tile's neighbours over threads, and so would waste most of each Philox block. Here one thread draws
for 32 neighbours, and only that word of bits passes between threads.
"""

import typing
from typing import NamedTuple

from gems_dropout.rng.mask import Mask, RowPattern, State
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.indexing import Steps, offset_of, steps
from gems_dropout.tiling.rows import row_runs
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import lanes

WORD = tl.constexpr(32)
KEPT = tl.constexpr(2.0)  # As a float this has a single bit, so it takes a shift and no comparison.
_BIT_OF_KEPT, _KEPT_AS_BITS = tl.constexpr(30), tl.constexpr(2**30)


class BitWords(NamedTuple):
    draw_of: tl.constexpr  # draw_of(state) is called once, ahead of a kernel's loop.
    keep: tl.constexpr  # keep(state, draw, number, details) gives the mask at the four positions from 4 * number.
    details: tuple | None
    start: int
    matrix_starts: Steps
    row_stride: int
    rows_start_blocks: tl.constexpr


def bit_words(mask: Mask, shape: Ints) -> BitWords:
    """For a batch of matrices of that shape."""
    pattern = typing.cast(RowPattern, mask.pattern)
    if pattern.strides[-1] != 1:
        raise Declined("its mask does not run along its rows")
    runs, row_stride = row_runs(shape[:-1], pattern.strides[:-1]), pattern.strides[-2]
    is_aligned = not any(each % 4 for each in (pattern.start, row_stride, *[run.stride for run in runs]))
    return BitWords(*pattern.quartets(), pattern.start, steps(runs), row_stride, constant(is_aligned))


@triton.jit
def _four_bits(state: State, draw: tl.tensor, number: tl.tensor, words: BitWords) -> tl.tensor:
    kept = words.keep(state, draw, number, words.details)
    bits = kept[0].to(tl.uint32)
    for at in tl.static_range(1, 4):
        bits |= kept[at].to(tl.uint32) << at
    return bits


@triton.jit
def keep_tile(state: State, draw: tl.tensor, words: BitWords, tile: tl.tuple) -> tl.tensor:
    """`KEPT` or 0, for a tile `(batch, row, first_column, column)` whose columns begin and end at multiples of 32."""
    COLUMNS: tl.constexpr = tile[3].shape[1]
    row, column = tile[1], tile[2] + tl.arange(0, COLUMNS // WORD)[None, :] * WORD
    first = words.start + offset_of(tile[0], words.matrix_starts) + row * words.row_stride + column
    lane = lanes(WORD // 4)[:, :, None]
    bits = tl.sum(_four_bits(state, draw, (first >> 2)[None, :, :] + lane, words) << (4 * lane).to(tl.uint32), 0)
    if not words.rows_start_blocks:
        skipped, beyond = (first & 3).to(tl.uint32), _four_bits(state, draw, (first >> 2) + WORD // 4, words)
        bits = (bits >> skipped) | (beyond << 1 << (skipped ^ 31))  # by 32 - skipped, but a shift by 32 is undefined
    place = tl.arange(0, WORD).to(tl.uint32)[None, None, :]
    own_byte = bits[:, :, None] >> (place & 24)  # Eight neighbours share this shift.
    own = (own_byte << ((place & 7 ^ 7) + (_BIT_OF_KEPT - 7))) & _KEPT_AS_BITS
    return tl.reshape(own, (row.shape[0], COLUMNS)).to(tl.float32, bitcast=True)
