"""The streams of SDPA's flash and efficient backends. docs/reproducibility.md defines them."""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
import torch

from gems_dropout.rng import philox
from gems_dropout.rng.bit_words import WORD, Quartets, quartets
from gems_dropout.rng.mask import State
from gems_dropout.rng.stock_stream import PLAIN_BLOCKS, noted_draw, uniform_of
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.strides import Ints, cdiv, row_major

_FLASH_ROUNDS = tl.constexpr(7)
_FLASH_COUNTERS = tl.constexpr(32)  # for each matrix


@triton.jit
def _keep_high_words(state: State, draw: tl.tuple, number: tl.tensor, details: None) -> list:
    seed, offset = draw
    words = philox.block(seed, (offset >> 2) + number.to(tl.uint32).to(tl.uint64), tl.full((), 0, tl.uint64))
    return [word >= state.threshold.to(tl.uint32) for word in words]


class EfficientPattern:
    """One word for each weight, in row-major order."""

    MAX_WEIGHTS = 2**31  # Stock's positions then wrap, differently between releases.

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def threshold(p: float) -> int:
        """The first word that is kept."""
        return min(bisect.bisect_right(range(2**32), float(np.float32(p)), key=uniform_of), 2**32 - 1)

    def advance(self, shape: Ints) -> int:
        return cdiv(math.prod(shape), 4) * 4

    def bit_words(self, shape: Ints) -> Quartets:
        return quartets(shape, row_major(shape), 0, draw_of=noted_draw, keep=_keep_high_words)

    def reach(self, shape: Ints) -> int:
        return math.prod(shape)

    def plain_keep(self, shape: Ints, threshold: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        numbers, first = torch.arange(cdiv(math.prod(shape), 4), device=seed.device), (offset >> 2) & (2**62 - 1)
        parts = [philox.plain_blocks(seed, first + each) >= threshold for each in numbers.split(PLAIN_BLOCKS)]
        return torch.cat(parts).as_strided(shape, row_major(shape))


class _FlashWords(NamedTuple):
    draw_of: tl.constexpr
    words_at: tl.constexpr
    spread_at: tl.constexpr


@triton.jit
def _kept_bytes(state: State, draw: tl.tuple, stream: _FlashWords, tile: tl.tuple) -> list:
    """Four words of (pair, word of bits, lane), in which the top bit of each byte says whether that is kept.

    The four lanes' blocks decide 32 keys for a pair of queries, which lie eight rows apart.
    """
    seed, offset = draw
    pair, lane = tl.arange(0, tile[2].shape[0] // 2)[:, None, None], tl.arange(0, 4)[None, None, :]
    low = offset + tile[0].to(tl.uint64) * _FLASH_COUNTERS + (4 * (pair % 8) + lane).to(tl.uint32).to(tl.uint64)
    high = (tile[1] // 16 + pair // 8).to(tl.uint32).to(tl.uint64) | (tile[3][:, :, None].to(tl.uint64) << 32)
    words = philox.block_after(seed, low, high, _FLASH_ROUNDS)
    # A byte is dropped if its sum with this overflows.
    addends = (255 - state.threshold.to(tl.uint32)) * 0x01010101
    return [
        ((word & addends) | ((word | addends) & ((word & 0x7F7F7F7F) + (addends & 0x7F7F7F7F)))) ^ 0xFFFFFFFF
        for word in words
    ]


@triton.jit
def _packed(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """A lane's part of 16 keys, for each query of the pair in one half."""
    bits = ((first >> 7) & 0x10001) | ((first >> 14) & 0x20002)
    bits |= ((second << 1) & 0x1000100) | ((second >> 6) & 0x2000200)
    return bits << (2 * tl.arange(0, 4)[None, None, :]).to(tl.uint32)


@triton.jit
def _flash_words(state: State, draw: tl.tuple, stream: _FlashWords, tile: tl.tuple) -> tl.tensor:
    ROWS: tl.constexpr = tile[2].shape[0]
    WORDS: tl.constexpr = tile[3].shape[1]
    kept = _kept_bytes(state, draw, stream, tile)
    early, late = _packed(kept[0], kept[1]), _packed(kept[2], kept[3])
    both = tl.sum(tl.join((early & 0xFFFF) | (late << 16), (early >> 16) | (late >> 16 << 16)), 2)
    return tl.reshape(tl.permute(tl.reshape(both, (ROWS // 16, 8, WORDS, 2)), (0, 3, 1, 2)), (ROWS, WORDS))


@triton.jit
def _flash_spread(state: State, draw: tl.tuple, stream: _FlashWords, tile: tl.tuple) -> tuple:
    ROWS: tl.constexpr = tile[2].shape[0]
    WORDS: tl.constexpr = tile[3].shape[1]
    kept = _kept_bytes(state, draw, stream, tile)
    words = tl.reshape(tl.join(tl.join(kept[0], kept[2]), tl.join(kept[1], kept[3])), (ROWS // 16, 8, WORDS, 4, 4))
    words = tl.reshape(tl.permute(words, (0, 1, 2, 4, 3)), (ROWS // 16, 8, WORDS * 16))[:, None, :, :, None]
    own = tl.reshape(tl.broadcast_to(words, (ROWS // 16, 2, 8, WORDS * 16, 2)), (ROWS, WORDS * WORD))
    byte = (tl.arange(0, ROWS) // 8 % 2 * 2)[:, None] + (tl.arange(0, WORDS * WORD) % 2)[None, :]
    return own, 0x80 << (8 * byte).to(tl.uint32)


class FlashPattern:
    """One byte for each weight."""

    MAX_WEIGHTS = math.inf

    @staticmethod
    def threshold(p: float) -> int:
        """The last byte that is kept."""
        return math.floor(255 * float(np.float32(1) - np.float32(p)))

    def advance(self, shape: Ints) -> int:
        return _FLASH_COUNTERS.value * math.prod(shape[:-2])

    def bit_words(self, shape: Ints) -> _FlashWords:
        return _FlashWords(constant(noted_draw), constant(_flash_words), constant(_flash_spread))

    def reach(self, shape: Ints) -> int:
        return math.prod(shape[:-1])

    def plain_keep(self, shape: Ints, threshold: int, seed: torch.Tensor, offset: torch.Tensor) -> torch.Tensor:
        counts = math.prod(shape[:-2]), cdiv(shape[-2], 16), 8, cdiv(shape[-1], WORD.value), 4
        matrix, band, row, word, lane = torch.meshgrid(
            [torch.arange(each, device=seed.device) for each in counts], indexing="ij"
        )
        low = offset + _FLASH_COUNTERS.value * matrix + 4 * row + lane
        words = philox.plain_blocks(seed, low, band + (word << 32), rounds=_FLASH_ROUNDS.value)
        keep = torch.stack([(words >> shift) & 255 <= threshold for shift in range(0, 32, 8)], -1).unflatten(-1, (2, 2))
        keep = keep.permute(0, 1, 6, 2, 3, 5, 4, 7).reshape(*shape[:-2], 16 * counts[1], -1)
        return keep[..., : shape[-2], : shape[-1]]
