"""Any stream's mask for a tile that goes into a matrix product.

A product spreads a tile's neighbours over threads, and so would waste most of each Philox block. Here one thread draws
for 32 neighbours, and only that word of bits passes between threads.

A stream's struct has `draw_of(state)`, to be called ahead of a loop, and `words_at(state, draw, struct, tile)`. That
tile is `(batch, first_row, row, word)`, with a column vector of rows and a row vector of the words' numbers. A stream
that lies as a product does may also have `spread_at`, which gives what `spread` makes of those words, and passes
nothing between threads.
"""

from typing import NamedTuple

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
_SELECT = tl.constexpr("{.reg .pred p; .reg .b32 t; and.b32 t, $1, $2; setp.ne.u32 p, t, 0; selp.f32 $0, $3, $4, p;}")


class Quartets(NamedTuple):
    """For a stream in which each block decides four neighbours."""

    draw_of: tl.constexpr
    words_at: tl.constexpr
    keep: tl.constexpr  # keep(state, draw, number, details) gives the mask at the four positions from 4 * number.
    details: tuple | None
    start: int
    matrix_starts: Steps
    row_stride: int
    rows_start_blocks: tl.constexpr
    spread_at: None = None


def quartets(
    shape: Ints, strides: Ints, start: int, *, draw_of: object, keep: object, details: tuple | None = None
) -> Quartets:
    """For a batch of matrices of that shape, whose positions in the stream have those strides."""
    if strides[-1] != 1:
        raise Declined("its mask does not run along its rows")
    runs, row_stride = row_runs(shape[:-1], strides[:-1]), strides[-2]
    is_aligned = not any(each % 4 for each in (start, row_stride, *[run.stride for run in runs]))
    functions = map(constant, (draw_of, _words_of_quartets, keep))
    return Quartets(*functions, details, start, steps(runs), row_stride, constant(is_aligned))  # type: ignore[call-arg, arg-type]


@triton.jit
def _four_bits(state: tl.tuple, draw: tl.tensor, number: tl.tensor, stream: Quartets) -> tl.tensor:
    kept = stream.keep(state, draw, number, stream.details)
    bits = kept[0].to(tl.uint32)
    for at in tl.static_range(1, 4):
        bits |= kept[at].to(tl.uint32) << at
    return bits


@triton.jit
def _words_of_quartets(state: tl.tuple, draw: tl.tensor, stream: Quartets, tile: tl.tuple) -> tl.tensor:
    first = stream.start + offset_of(tile[0], stream.matrix_starts) + tile[2] * stream.row_stride + tile[3] * WORD
    lane = lanes(WORD // 4)[:, :, None]
    bits = tl.sum(_four_bits(state, draw, (first >> 2)[None, :, :] + lane, stream) << (4 * lane).to(tl.uint32), 0)
    if not stream.rows_start_blocks:
        skipped, beyond = (first & 3).to(tl.uint32), _four_bits(state, draw, (first >> 2) + WORD // 4, stream)
        bits = (bits >> skipped) | (beyond << 1 << (skipped ^ 31))  # by 32 - skipped, but a shift by 32 is undefined
    return bits


@triton.jit
def as_factors(words: tl.tensor) -> tl.tensor:
    """`KEPT` or 0 for each bit of a matrix of words."""
    place = tl.arange(0, WORD).to(tl.uint32)[None, None, :]
    own_byte = words[:, :, None] >> (place & 24)  # Eight neighbours share this shift.
    own = (own_byte << ((place & 7 ^ 7) + (_BIT_OF_KEPT - 7))) & _KEPT_AS_BITS
    return tl.reshape(own, (words.shape[0], words.shape[1] * WORD)).to(tl.float32, bitcast=True)


@triton.jit
def spread(words: tl.tensor, TRANSPOSED: tl.constexpr) -> tuple:
    """For each bit of a matrix of words, a word and a single bit to test it with."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    place = (tl.arange(0, WORDS * WORD) % WORD).to(tl.uint32)
    if TRANSPOSED:
        own = tl.reshape(tl.broadcast_to(tl.trans(words)[:, None, :], (WORDS, WORD, ROWS)), (WORDS * WORD, ROWS))
        bit = (1 << place)[:, None]
    else:
        own = tl.reshape(tl.broadcast_to(words[:, :, None], (ROWS, WORDS, WORD)), (ROWS, WORDS * WORD))
        # In a product a thread has two neighbours of every eight. After its one shift, each test is by a constant.
        own, bit = own >> (place & 6)[None, :], (1 << (place & 25))[None, :]
    return own, bit


@triton.jit
def select(tests: tl.tuple, value: tl.tensor, other: tl.tensor, IN_PTX: tl.constexpr) -> tl.tensor:
    """The value where the bit is set, for what `spread` gives. LLVM would pack the tests into words again."""
    other = tl.cast(other, tl.float32)
    if IN_PTX:
        value = tl.inline_asm_elementwise(
            _SELECT, "=f,r,r,f,f", [tests[0], tests[1], value, other], tl.float32, True, 1
        )
    else:
        value = tl.where((tests[0] & tests[1]) != 0, value, other)
    return value
