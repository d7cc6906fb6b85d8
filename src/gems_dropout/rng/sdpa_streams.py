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


@triton.jit
def _dropped_bytes(word: tl.tensor, addends: tl.tensor) -> tl.tensor:
    """The top bit of each byte says whether its sum with the addend's overflows."""
    lower_sums = (word & 0x7F7F7F7F) + (addends & 0x7F7F7F7F)
    return (word & addends) | ((word | addends) & lower_sums)


@triton.jit
def _dropped_bits(first: tl.tensor, second: tl.tensor, addends: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """For 16 keys, from two words of each lane's block. The lower half is a query's, and the upper its partner's."""
    first, second = _dropped_bytes(first, addends), _dropped_bytes(second, addends)
    bits = ((first >> 7) & 0x10001) | ((first >> 14) & 0x20002)
    bits |= ((second << 1) & 0x1000100) | ((second >> 6) & 0x2000200)
    return tl.sum(bits << (2 * lane).to(tl.uint32), 2)


@triton.jit
def _flash_words(state: State, draw: tl.tuple, stream: _FlashWords, tile: tl.tuple) -> tl.tensor:
    """Four blocks, one for each lane, decide 32 keys of a query and of its partner, which is eight rows on."""
    ROWS: tl.constexpr = tile[2].shape[0]
    WORDS: tl.constexpr = tile[3].shape[1]
    seed, offset = draw
    pair, lane = tl.arange(0, ROWS // 2)[:, None, None], tl.arange(0, 4)[None, None, :]
    low = offset + tile[0].to(tl.uint64) * _FLASH_COUNTERS + (4 * (pair % 8) + lane).to(tl.uint32).to(tl.uint64)
    high = (tile[1] // 16 + pair // 8).to(tl.uint32).to(tl.uint64) | (tile[3][:, :, None].to(tl.uint64) << 32)
    words = philox.block_after(seed, low, high, _FLASH_ROUNDS)
    addends = (255 - state.threshold.to(tl.uint32)) * 0x01010101
    early, late = _dropped_bits(words[0], words[1], addends, lane), _dropped_bits(words[2], words[3], addends, lane)
    both = tl.join((early & 0xFFFF) | (late << 16), (early >> 16) | (late >> 16 << 16)) ^ 0xFFFFFFFF
    return tl.reshape(tl.permute(tl.reshape(both, (ROWS // 16, 8, WORDS, 2)), (0, 3, 1, 2)), (ROWS, WORDS))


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
        return _FlashWords(constant(noted_draw), constant(_flash_words))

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
