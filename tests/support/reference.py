"""The streams in NumPy, from their definitions. It imports nothing from the package; torch only rounds and stores."""

import math
from typing import NamedTuple

import numpy as np
import torch

WORD = np.uint64(0xFFFFFFFF)
HALF = np.uint64(32)
SELU = 1.7580993408473766


def philox(key, low, high=0, rounds=10):
    """The words of each block, along a new last axis."""
    low, high = np.broadcast_arrays(np.asarray(low, np.uint64), np.asarray(high, np.uint64))
    a, b, c, d = low & WORD, low >> HALF, high & WORD, high >> HALF
    for round_number in range(rounds):
        first_key = np.uint64((key + round_number * 0x9E3779B9) % 2**32)
        second_key = np.uint64(((key >> 32) + round_number * 0xBB67AE85) % 2**32)
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (right >> HALF) ^ b ^ first_key, right & WORD, (left >> HALF) ^ d ^ second_key, left & WORD
    return np.stack([a, b, c, d], -1)


def _select(words, which):
    return np.take_along_axis(words, which[..., None], -1)[..., 0]


def portable_keep(shape, p, key, first=0):
    position = first + np.arange(math.prod(shape))
    words = _select(philox(key % 2**64, position // 4), position % 4)
    return torch.from_numpy(words >= math.floor(p * 2**32)).reshape(shape)


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def portable_dropout(input, p, key, shared=(), *, alpha=False, scaled=True):
    shape = [1 if dim in shared else size for dim, size in enumerate(input.shape)]
    value = wide(input)
    keep = portable_keep(shape, p, key).to(value)
    if p == 1:
        return (value * 0).to(input.dtype)
    if not alpha:
        return (value * (keep * (1 / (1 - p) if scaled else 1))).to(input.dtype)
    a = 1 / math.sqrt((SELU * SELU * p + 1) * (1 - p))
    shift = keep * (SELU * a * p) + (1 - keep) * (SELU * a * (p - 1))
    return (value * (keep * a) + shift).to(input.dtype)


class Gpu(NamedTuple):
    seed: int
    offset: int
    resident_threads: int = 132 * 2048

    def threads(self, count):
        return min(256 * math.ceil(count / 256), self.resident_threads)

    def words(self, thread, number):
        return philox(self.seed, self.offset // 4 + number, thread)


def _uniform(words):
    return (words.astype(np.float32).astype(np.float64) * 2.0**-32 + 2.0**-33).astype(np.float32)


def _kept(words, q, dtype):
    return _uniform(words).astype(np.float64) < (q if dtype == torch.float64 else float(np.float32(q)))


def _memory_positions(tensor):
    like = torch.empty_like(tensor, device="meta")
    return torch.arange(like.numel()).as_strided(like.shape, like.stride()).contiguous().numpy().reshape(like.shape)


def _vector_width(input, vector_bytes):
    if torch.empty_like(input, device="meta").squeeze().stride() != input.squeeze().stride():
        return 1
    width = vector_bytes // input.element_size()
    while input.numel() % width or input.data_ptr() % (width * input.element_size()):
        width //= 2
    return width


def fused_keep(input, q, gpu, *, packed=False, vector_bytes=16):
    """`native_dropout`'s mask, and the generator's advance."""
    count, width = input.numel(), _vector_width(input, vector_bytes)
    threads = gpu.threads(count)
    position = _memory_positions(input) if width > 1 else np.arange(count).reshape(input.shape)
    visit, thread = np.divmod(position // width, threads)
    draw = visit * (width if packed or width == 1 else max(width, 4)) + position % width
    keep = _kept(_select(gpu.words(thread, draw // 4), np.asarray(draw % 4)), q, input.dtype)
    reserved = max(width, 4) if packed else 4
    return torch.as_tensor(keep, device=input.device), reserved * math.ceil(count / (reserved * threads))


def flash_keep(shape, p, gpu):
    """The mask of SDPA's flash backend, and the generator's advance."""
    matrix, query, key = np.indices((math.prod(shape[:-2]), *shape[-2:]))
    low, high = gpu.offset + 32 * matrix + 4 * (query % 8) + key % 8 // 2, query // 16 + 2**32 * (key // 32)
    word = _select(philox(gpu.seed, low, high, rounds=7), key % 32 // 8).astype(np.int64)
    byte = word >> 8 * (2 * (query // 8 % 2) + key % 2) & 255
    keep = byte <= math.floor(255 * float(np.float32(1) - np.float32(p)))
    return torch.from_numpy(keep).reshape(shape), 32 * len(matrix)


def efficient_keep(shape, p, gpu):
    count = math.prod(shape)
    words = philox(gpu.seed, gpu.offset // 4 + np.arange(math.ceil(count / 4))).flatten()[:count]
    return torch.from_numpy(_uniform(words) > np.float32(p)).reshape(shape), 4 * math.ceil(count / 4)


def _noise_keep(position, q, dtype, gpu):
    threads = gpu.threads(position.size)
    visit, thread = map(np.asarray, np.divmod(position, threads))
    if dtype != torch.float64:
        keep = _kept(_select(gpu.words(thread, visit // 4), np.asarray(visit % 4)), q, dtype)
        return keep, 4 * math.ceil(position.size / (4 * threads))
    words, pair = gpu.words(thread, visit // 2), visit % 2 * 2
    bits = _select(words, np.asarray(pair)) ^ (_select(words, np.asarray(pair + 1)) << np.uint64(21))
    return bits.astype(np.float64) * 2.0**-53 + 2.0**-54 < q, 4 * math.ceil(position.size / (2 * threads))


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, keep, p):
        scale = 1 / (1 - p if input.dtype == torch.float64 else float(np.float32(1 - p)))
        ctx.keep, ctx.p = keep, p
        return torch.empty_like(input).copy_(wide(input) * keep * scale)

    @staticmethod
    def backward(ctx, grad):
        if torch.is_grad_enabled():
            return grad * (ctx.keep.to(grad.dtype) * (1 / (1 - ctx.p))), None, None
        return (wide(grad) * ctx.keep * (1 / (1 - ctx.p))).to(grad.dtype), None, None


def stock_dropout(name, input, p, gpu):
    """The differentiable result of a training call of `torch.<name>` on that GPU, and the generator's advance."""
    if name == "dropout":
        keep, advance = fused_keep(input, 1 - p, gpu)
        return _Scaled.apply(input, keep, p), advance
    if name.startswith("feature"):
        noise = input.new_empty(input.shape[:2] + (1,) * (input.dim() - 2))
    else:
        noise = torch.empty_like(input)
    keep, advance = _noise_keep(_memory_positions(noise), 1 - p, input.dtype, gpu)
    keep = wide(noise.copy_(torch.as_tensor(keep)))
    multiply, add = (torch.Tensor.mul_, torch.Tensor.add_) if name.endswith("_") else (torch.mul, torch.add)
    if "alpha" not in name:
        return multiply(input, (keep * (1 / (1 - p))).to(input.dtype)), advance
    a = 1 / math.sqrt((SELU * SELU * p + 1) * (1 - p))
    shift = (wide(((keep - 1) * (SELU * a)).to(input.dtype)) + SELU * a * p).to(input.dtype)
    return add(multiply(input, (keep * a).to(input.dtype)), shift), advance
