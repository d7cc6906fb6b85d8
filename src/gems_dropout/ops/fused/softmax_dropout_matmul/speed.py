"""Foresees whether stock would be quicker at one attention, forward and backward together.

The times are in picoseconds on an H100. docs/performance.md says how they were fitted, and how far they hold.
"""

import math
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.attention.tilings import FULL_TILING, Tiling, no_larger_than, trimmed
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import H100, Chip
from gems_dropout.tiling.strides import cdiv

MAX_FP32_WIDTH = 128  # Beyond it the terms of the values do not fit in registers.
HOSTS_TIME = 150e6  # about what it takes to launch stock's kernels, so that a shorter time decides nothing
USUAL_WIDTH = 64  # of the values, which the costs are given for

STOCKS_START = 27e6
STOCKS_FP32_WEIGHTS = 19  # more for each score, if it drops in fp32 ahead of a product in 16 bits
STOCKS_STEP = 1  # for each byte of the scores, in a step ahead of the softmax


class _Costs(NamedTuple):
    score: float
    product: float  # for each score of whole tiles
    row: float  # for each query and each key


class _Fit(NamedTuple):
    ours: _Costs
    stocks: _Costs
    # For each key and each query that one program goes along, and the factor on both for unaligned rows.
    forward_key: float
    backward_query: float
    unaligned_passes: float
    stocks_unaligned_products: float = 1  # a factor


_IN_16_BITS = _Fit(
    ours=_Costs(score=4.2, product=2.2, row=130),
    stocks=_Costs(score=12, product=1.2, row=120),
    forward_key=38e3,
    backward_query=20e3,
    unaligned_passes=1.1,
    stocks_unaligned_products=2.3,
)
_IN_TF32 = _Fit(
    ours=_Costs(score=8.3, product=7.5, row=160),
    stocks=_Costs(score=21, product=1.5, row=270),
    forward_key=59e3,
    backward_query=40e3,
    unaligned_passes=1.4,
)
_IN_FP32 = _Fit(
    ours=_Costs(score=8, product=13, row=230),
    stocks=_Costs(score=26, product=4.8, row=230),
    forward_key=51e3,
    backward_query=58e3,
    unaligned_passes=1.7,
)


class Work(NamedTuple):
    problem: Problem
    chip: Chip
    folded_steps: int  # ahead of the softmax
    dropped_dtype: torch.dtype

    @property
    def _fit(self) -> _Fit:
        if self.problem.dtype.itemsize == 2:
            return _IN_16_BITS
        return _IN_TF32 if self.problem.precision(self.chip).tf32.value else _IN_FP32

    def _in_whole_tiles(self, tile: Tiling) -> tuple[int, int]:
        """How many scores and rows that makes."""
        *batch, queries, keys = self.problem.shape
        queries, keys = cdiv(queries, tile.queries) * tile.queries, cdiv(keys, tile.keys) * tile.keys
        return math.prod(batch) * queries * keys, math.prod(batch) * (queries + keys)

    def _on_this_chip(self, time: float) -> float:
        return time * H100.multiprocessors / self.chip.multiprocessors

    def our_time(self) -> float:
        """A program goes along all keys forward, and all queries backward. Few programs leave the GPU waiting."""
        problem, fit = self.problem, self._fit
        scores, rows = self._in_whole_tiles(trimmed(FULL_TILING, problem))
        costs, width, (queries, keys) = fit.ours, problem.block_width / USUAL_WIDTH, problem.shape[-2:]
        busy = self._on_this_chip(scores * costs.score + (scores * costs.product + rows * costs.row) * width) / 2
        slowness = math.sqrt(max(width, 1)) * (1 if problem.has_aligned_rows else fit.unaligned_passes)
        return max(busy, keys * fit.forward_key * slowness) + max(busy, queries * fit.backward_query * slowness)

    def stocks_time(self) -> float:
        """Its products pad much as our kernels do, but cuBLAS picks its tiles anew for each length."""
        problem, costs = self.problem, self._fit.stocks
        scores, rows = self._in_whole_tiles(no_larger_than(FULL_TILING, problem.shape))
        per_score = costs.score + self.folded_steps * problem.dtype.itemsize * STOCKS_STEP
        per_score += STOCKS_FP32_WEIGHTS * (self.dropped_dtype.itemsize > problem.dtype.itemsize)
        products = (scores * costs.product + rows * costs.row) * problem.width / USUAL_WIDTH
        products *= 1 if problem.has_aligned_rows else self._fit.stocks_unaligned_products
        return STOCKS_START + self._on_this_chip(math.prod(problem.shape) * per_score + products)


def check_speed(work: Work) -> None:
    problem, chip = work.problem, work.chip
    if not chip.has_tensor_cores:
        raise Declined("on a GPU below sm_80, stock is quicker")
    if problem.precision(chip).by_terms.value and problem.width > MAX_FP32_WIDTH:
        raise Declined(f"stock is quicker for fp32 values that are more than {MAX_FP32_WIDTH} wide")
    if work.our_time() > max(work.stocks_time(), HOSTS_TIME):
        raise Declined("stock is quicker for matrices of this size and number")
