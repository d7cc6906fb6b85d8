"""Which calls our kernels speed up. The limits and costs are an H200's, and docs/performance.md has their method."""

import math

import torch

from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.runtime.plan import Chip
from gems_dropout.tiling.strides import cdiv

TILE = 64  # queries, keys and features
TILE_NS = {torch.float16: 45, torch.bfloat16: 45, torch.float32: 150}  # forward and backward
MATH_NS_PER_WEIGHT, MATH_NS_PER_FEATURE = 0.045, 0.034
HOST_NS = 30_000  # Well below this the host decides, and we launch less than stock does.


def _tiles(problem: Problem) -> int:
    return math.prod(cdiv(each, TILE) for each in problem.shape[-2:])


def _our_ns(problem: Problem) -> float:
    """For each matrix."""
    return _tiles(problem) * TILE_NS[problem.dtype] * max(problem.block_depth, problem.block_width, TILE) / TILE


def _beats_flash(problem: Problem) -> bool:
    """It has kernels for 96, 160 and 192 features, where we pad to a power of two. Loops of two tiles mostly wait."""
    queries, keys = problem.shape[-2:]
    return (problem.depth <= 64 or 96 < problem.depth <= 128) and not (keys <= 2 * TILE and queries > 8 * TILE)


def _beats_efficient(problem: Problem) -> bool:
    """It is as quick on tiles that are nearly empty."""
    used = math.prod(problem.shape[-2:]) / (_tiles(problem) * TILE**2)
    if problem.dtype == torch.float32:
        return max(problem.depth, problem.width) <= TILE and used >= 1 / 2
    return used > 1 / 4 or _tiles(problem) > 1


def _maths_ns(problem: Problem) -> float:
    queries, keys = problem.shape[-2:]
    features = (queries + keys) * (problem.depth + problem.width) / 2
    return MATH_NS_PER_WEIGHT * queries * keys + MATH_NS_PER_FEATURE * features


def _beats_math(problem: Problem) -> bool:
    return _our_ns(problem) < 0.9 * _maths_ns(problem)


def _waits_for_the_host(problem: Problem) -> bool:
    return math.prod(problem.shape[:-2]) * _our_ns(problem) < HOST_NS


def beats_given_scores(problem: Problem, chip: Chip) -> bool:
    """For attention that is written out, which takes about half the math backend's time, as that works in fp32."""
    return chip.has_tensor_cores and (_waits_for_the_host(problem) or _our_ns(problem) < _maths_ns(problem) / 2)


_BEATS = {
    Backend.FLASH_ATTENTION: _beats_flash,
    Backend.EFFICIENT_ATTENTION: _beats_efficient,
    Backend.MATH: _beats_math,
}


def is_quicker(call: SdpaCall, chip: Chip) -> bool:
    """On chips that were not timed, only where the margin is wide."""
    problem = call.problem
    has_wide_margin = call.backend is not Backend.FLASH_ATTENTION and problem.dtype.itemsize == 2
    if not (chip.has_tensor_cores and (chip.is_hopper or has_wide_margin)):
        return False
    return _waits_for_the_host(problem) or _BEATS[call.backend](problem)
