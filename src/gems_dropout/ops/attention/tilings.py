"""The sizes of the kernels' tiles."""

import enum
from typing import NamedTuple

from gems_dropout.ops.attention.logits import Logits
from gems_dropout.ops.attention.problem import ALIGNED, Problem
from gems_dropout.ops.common.products import LARGE_SHARED_BYTES, LEAST_BLOCK
from gems_dropout.rng.bit_words import WORD
from gems_dropout.runtime.plan import Chip, Ints
from gems_dropout.tiling.batches import Matrices
from gems_dropout.tiling.strides import next_power_of_2

REGISTERS_FOR_THREE = 168  # With more, only two programs of four warps fit on a multiprocessor.


def _operands(logits: Logits) -> list[Matrices]:
    return [each for each in (logits.scores, logits.bias, logits.second_bias, logits.filling.mask) if each]


def _is_aligned(logits: Logits) -> bool:
    return logits.scores.unit.value >= ALIGNED


class Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int = 4
    registers: int | None = None

    def fitted(self, chip: Chip, logits: Logits) -> "Tiling":
        """Each stage holds a tile of each operand. A third of the shared memory is left for the rest."""
        stage_bytes = self.queries * self.keys * max(sum(each.pointer.dtype.itemsize for each in _operands(logits)), 1)
        return self._replace(stages=max(min(self.stages, chip.shared_memory_bytes * 2 // 3 // stage_bytes), 1))


FULL_TILING = Tiling(64, 64, stages=3)
# By the most bytes in a row of the values' tile, which counts as at least 64 wide.
FORWARD = {128: FULL_TILING, 256: Tiling(64, 64, stages=2), 1024: Tiling(64, 32, stages=2)}
BACKWARD = {
    128: FULL_TILING,
    256: Tiling(64, 64, stages=2),
    512: Tiling(32, 32, stages=2),
    1024: Tiling(16, 32, stages=2),
}
ON_A_SMALL_CHIP = {128: Tiling(64, 64, stages=1), 512: Tiling(32, 32, stages=1), 1024: Tiling(16, 32, stages=1)}
# For a forward that saves the softmax, in 16 bits. It does more for each score, and gains most by a third program.
SAVING = Tiling(64, 32, stages=3, registers=REGISTERS_FOR_THREE)
MAX_SAVING_WIDTH = 128
INTERPRETED = Tiling(128, 128, stages=1)


class Kernel(enum.Enum):
    FORWARD = enum.auto()
    SAVING_FORWARD = enum.auto()
    QUERIES = enum.auto()
    KEYS = enum.auto()
    BIAS = enum.auto()


# Where the scores are a product, by the most bytes in a row of the wider head dimension. These fit an A100 too.
_FOR_THREE = Tiling(64, 64, stages=3, registers=REGISTERS_FOR_THREE)
OF_PRODUCTS = {
    Kernel.FORWARD: {128: _FOR_THREE, 256: Tiling(64, 64, stages=2), 512: Tiling(64, 32, stages=2)},
    Kernel.QUERIES: {128: _FOR_THREE, 256: Tiling(64, 64, stages=2), 512: Tiling(64, 32, stages=2)},
    Kernel.KEYS: {128: FULL_TILING, 256: Tiling(32, 64, stages=3), 512: Tiling(64, 64, stages=1, warps=8)},
    Kernel.BIAS: {256: Tiling(64, 64, stages=2), 512: Tiling(64, 32, stages=1)},
}
OF_FP32_PRODUCTS = {
    Kernel.FORWARD: {256: Tiling(64, 64, stages=2), 512: Tiling(64, 32, stages=1)},
    Kernel.QUERIES: {256: Tiling(64, 64, stages=1), 512: Tiling(64, 32, stages=1)},
    Kernel.KEYS: {256: Tiling(32, 64, stages=1), 512: Tiling(32, 32, stages=1)},
    Kernel.BIAS: {256: Tiling(64, 32, stages=2), 512: Tiling(64, 32, stages=1)},
}
OF_PRODUCTS_ON_A_SMALL_CHIP = {
    128: Tiling(64, 64, stages=2),
    256: Tiling(32, 32, stages=2),
    512: Tiling(32, 32, stages=1),
}


def _is_large(chip: Chip) -> bool:
    return chip.shared_memory_bytes >= LARGE_SHARED_BYTES


def no_larger_than(tiling: Tiling, scores_shape: Ints) -> Tiling:
    queries, keys = map(next_power_of_2, scores_shape[-2:])
    queries, keys = min(tiling.queries, max(queries, LEAST_BLOCK)), min(tiling.keys, max(keys, WORD.value))
    return tiling._replace(queries=queries, keys=keys)


def trimmed(tiling: Tiling, problem: Problem) -> Tiling:
    """Lengths that change keep whole tiles, so that they share their kernels."""
    return tiling if problem.has_changing_lengths else no_larger_than(tiling, problem.shape)


def _by_row_bytes(tilings: dict[int, Tiling], problem: Problem) -> Tiling:
    row_bytes = max(problem.block_width, problem.block_depth, 64) * problem.dtype.itemsize
    return next(each for most, each in tilings.items() if row_bytes <= most)


def _for_given_scores(tilings: dict[int, Tiling], problem: Problem, chip: Chip) -> Tiling:
    tiling = _by_row_bytes(tilings if _is_large(chip) else ON_A_SMALL_CHIP, problem)
    return trimmed(INTERPRETED if chip.interpreted else tiling, problem)


def _may_limit_registers(problem: Problem, chip: Chip) -> bool:
    """Products of fp32 terms would spill, and a small chip lacks room for a third program."""
    return _is_large(chip) and not chip.interpreted and problem.dtype.itemsize == 2


def _saving_tiling(problem: Problem, chip: Chip, logits: Logits, *, returns_weights: bool) -> Tiling:
    """Weights that are returned take most of the time, and aligned ones go quicker in long stretches."""
    fits_three = problem.block_width <= MAX_SAVING_WIDTH and _may_limit_registers(problem, chip)
    if (returns_weights and _is_aligned(logits)) or not fits_three:
        return _for_given_scores(FORWARD, problem, chip)
    would_spill = not _is_aligned(logits) and len(_operands(logits)) > 2  # Each of their elements has an address.
    return trimmed(SAVING._replace(registers=None) if would_spill else SAVING, problem)


def _forward_tiling(problem: Problem, chip: Chip, logits: Logits, *, returns_weights: bool) -> Tiling:
    """Triton deals an unaligned row out to its threads one by one, and then spends most of its time summing it.

    It does better if the tile has the shape of the output's, whose rows are aligned. Such loads are not made
    ahead of time, so it takes a third program to hide them.
    """
    tiling, width = _for_given_scores(FORWARD, problem, chip), problem.block_width
    if _is_aligned(logits) or chip.interpreted or width * problem.dtype.itemsize > 256:
        return tiling
    is_plain = len(_operands(logits)) == 1 and not returns_weights
    # Wider values would spill. Narrower ones need fewer registers than the limit, and would grow to fill it.
    fits_three = is_plain and width == 64 and _may_limit_registers(problem, chip)
    queries = min(tiling.queries, tiling.queries * 64 // width)
    return tiling._replace(queries=queries, keys=width, registers=REGISTERS_FOR_THREE if fits_three else None)


def _backward_tiling(problem: Problem, chip: Chip) -> Tiling:
    """Tensor cores do best with 64 queries. Where registers are short, stages go first, and then queries."""
    tiling = _for_given_scores(BACKWARD, problem, chip)
    if not problem.has_aligned_rows and problem.block_width * problem.dtype.itemsize > 128 and not chip.interpreted:
        return tiling._replace(queries=min(tiling.queries, 32))
    return tiling._replace(stages=1) if problem.precision(chip).by_terms.value and problem.block_width <= 64 else tiling


def _of_product(kernel: Kernel, problem: Problem, chip: Chip, logits: Logits) -> Tiling:
    """No length has a say, so that all share the compiled kernels."""
    if chip.interpreted:
        return INTERPRETED
    if not _is_large(chip):
        return _by_row_bytes(OF_PRODUCTS_ON_A_SMALL_CHIP, problem)
    tiling = _by_row_bytes((OF_PRODUCTS if problem.dtype.itemsize == 2 else OF_FP32_PRODUCTS)[kernel], problem)
    loads_tiles_of_bias = kernel is not Kernel.FORWARD and logits.bias and not logits.bias.shares_rows.value
    return (
        tiling._replace(stages=min(tiling.stages, 2))
        if loads_tiles_of_bias and not logits.is_bias_transposed
        else tiling
    )


def tiling_for(
    kernel: Kernel, problem: Problem, chip: Chip, logits: Logits, *, returns_weights: bool = False
) -> Tiling:
    if problem.depth:
        return _of_product(kernel, problem, chip, logits)
    if kernel in (Kernel.QUERIES, Kernel.KEYS):
        return _backward_tiling(problem, chip).fitted(chip, logits)
    choose = _saving_tiling if kernel is Kernel.SAVING_FORWARD else _forward_tiling
    return choose(problem, chip, logits, returns_weights=returns_weights).fitted(chip, logits)
