"""Philox4x32-10, in Triton, in plain tensor operations, and on the host."""

import numpy as np
import torch

from gems_dropout.runtime.language import tl, triton

ROUNDS = tl.constexpr(10)
MULTIPLIER_A = tl.constexpr(0xD2511F53)
MULTIPLIER_B = tl.constexpr(0xCD9E8D57)
KEY_STEP_A = tl.constexpr(0x9E3779B9)
KEY_STEP_B = tl.constexpr(0xBB67AE85)


@triton.jit
def block(key: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple:
    """The four words for a uint64 key and the two uint64 halves of a counter, which broadcast."""
    return block_after(key, low, high, ROUNDS)


@triton.jit
def block_after(key: tl.tensor, low: tl.tensor, high: tl.tensor, ROUNDS: tl.constexpr) -> tuple:
    low, high = tl.broadcast(low, high)
    key_a, key_b = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    w0, w1 = low.to(tl.uint32), (low >> 32).to(tl.uint32)
    w2, w3 = high.to(tl.uint32), (high >> 32).to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        # One 64-bit product is one instruction; `tl.philox` asks for its two halves apart.
        product_a = w0.to(tl.uint64) * MULTIPLIER_A
        product_b = w2.to(tl.uint64) * MULTIPLIER_B
        w0 = (product_b >> 32).to(tl.uint32) ^ w1 ^ key_a
        w2 = (product_a >> 32).to(tl.uint32) ^ w3 ^ key_b
        w1, w3 = product_b.to(tl.uint32), product_a.to(tl.uint32)
        key_a = tl.add(key_a, KEY_STEP_A, sanitize_overflow=False)
        key_b = tl.add(key_b, KEY_STEP_B, sanitize_overflow=False)
    return w0, w1, w2, w3


@triton.jit
def pick(words: tl.tuple, which: tl.tensor) -> tl.tensor:
    """Word number `which` of each block."""
    odd = (which & 1) != 0
    return tl.where((which & 2) != 0, tl.where(odd, words[3], words[2]), tl.where(odd, words[1], words[0]))


@triton.jit
def _joined(words: tl.tuple) -> tl.tensor:
    """Two new last axes of size 2, which count the words in order."""
    return tl.join(tl.join(words[0], words[2]), tl.join(words[1], words[3]))


@triton.jit
def along_vectors(words: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    """From blocks (n, a, b) to a x b vectors, each of which holds its n blocks' words in order."""
    return tl.reshape(tl.permute(_joined(words), (1, 2, 0, 3, 4)), SHAPE)


@triton.jit
def across_vectors(words: tl.tuple) -> tl.tensor:
    """From blocks (width, b) to 4 x b vectors, each of which holds one word of every lane's block."""
    return tl.reshape(tl.permute(_joined(words), (2, 3, 1, 0)), (4 * words[0].shape[1], words[0].shape[0]))


def plain_blocks(
    key: torch.Tensor, low: torch.Tensor, high: torch.Tensor | int = 0, *, rounds: int = ROUNDS.value
) -> torch.Tensor:
    """`block` on any device, in int64, with the four words along a new last dimension. `high` broadcasts to `low`."""
    word = 0xFFFFFFFF
    key = key.reshape(())
    steps = torch.arange(rounds, device=key.device)
    keys_a, keys_b = key + steps * KEY_STEP_A.value, (key >> 32) + steps * KEY_STEP_B.value
    w0, w1, w2, w3 = low & word, low >> 32, *[torch.zeros_like(low).add_(each) for each in (high & word, high >> 32)]
    for key_a, key_b in zip(keys_a, keys_b, strict=True):
        # Products wrap in int64 and keep their bits. Only a word about to be multiplied needs its top cleared.
        product_a, product_b = w0.mul_(MULTIPLIER_A.value), w2.mul_(MULTIPLIER_B.value)
        w0 = w1.bitwise_xor_(product_b >> 32).bitwise_xor_(key_a).bitwise_and_(word)
        w2 = w3.bitwise_xor_(product_a >> 32).bitwise_xor_(key_b).bitwise_and_(word)
        w1, w3 = product_b, product_a
    return torch.stack((w0, w1 & word, w2, w3 & word), dim=-1)


def first_words(key: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Word 0 of `block` on the host, for uint64 halves that broadcast, of which `high` is below 2^32."""
    word, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    w0, w1, w2, w3 = low & word, low >> half, high, np.zeros_like(high)
    for at in range(ROUNDS.value):
        key_a, key_b = (
            np.uint64(each % 2**32) for each in (key + at * KEY_STEP_A.value, (key >> 32) + at * KEY_STEP_B.value)
        )
        w1, w3, w0, w2 = w2 * np.uint64(MULTIPLIER_B.value), w0 * np.uint64(MULTIPLIER_A.value), w1 ^ key_a, w3 ^ key_b
        w0, w2 = (w0 ^ (w1 >> half)) & word, (w2 ^ (w3 >> half)) & word
    return w0
