"""The sizes of the kernels' tiles."""

from typing import NamedTuple

import torch

from gems_dropout.ops.common.products import LARGE_SHARED_BYTES, LEAST_BLOCK
from gems_dropout.ops.fused.softmax_dropout_matmul.logits import Logits
from gems_dropout.ops.fused.softmax_dropout_matmul.tiles import Precision
from gems_dropout.rng.bit_words import WORD
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import Chip, Ints, TensorSpec
from gems_dropout.tiling.batches import Matrices, broadcast_to
from gems_dropout.tiling.strides import next_power_of_2

MAX_WIDTH = 256  # of the values
ALIGNED = 4  # Rows that start at multiples of so many elements are loaded and stored in wide pieces.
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


class Problem(NamedTuple):
    shape: Ints  # of the weights, as the product takes them
    width: int
    dtype: torch.dtype  # of the product
    tf32: bool

    @property
    def block_width(self) -> int:
        return max(next_power_of_2(self.width), WORD.value)

    @property
    def has_aligned_rows(self) -> bool:
        """Where they lie densely, as the gradient's do."""
        return self.shape[-1] % ALIGNED == 0

    def trimmed(self, tiling: Tiling) -> Tiling:
        """No larger than a matrix needs."""
        queries, keys = map(next_power_of_2, self.shape[-2:])
        queries, keys = min(tiling.queries, max(queries, LEAST_BLOCK)), min(tiling.keys, max(keys, WORD.value))
        return tiling._replace(queries=queries, keys=keys)

    def tiling(self, tilings: dict[int, Tiling], chip: Chip) -> Tiling:
        tilings = tilings if chip.shared_memory_bytes >= LARGE_SHARED_BYTES else ON_A_SMALL_CHIP
        tiling = next(each for most, each in tilings.items() if max(self.block_width, 64) * self.dtype.itemsize <= most)
        return self.trimmed(INTERPRETED if chip.interpreted else tiling)

    def _may_limit_registers(self, chip: Chip) -> bool:
        """Products of fp32 terms would spill, and a small chip lacks room for a third program."""
        is_large = chip.shared_memory_bytes >= LARGE_SHARED_BYTES and not chip.interpreted
        return is_large and self.dtype.itemsize == 2

    def saving_tiling(self, chip: Chip, logits: Logits, *, returns_weights: bool) -> Tiling:
        """Weights that are returned take most of the time, and aligned ones go quicker in long stretches."""
        fits_three = self.block_width <= MAX_SAVING_WIDTH and self._may_limit_registers(chip)
        if (returns_weights and _is_aligned(logits)) or not fits_three:
            return self.tiling(FORWARD, chip)
        would_spill = not _is_aligned(logits) and len(_operands(logits)) > 2  # Each of their elements has an address.
        return self.trimmed(SAVING._replace(registers=None) if would_spill else SAVING)

    def forward_tiling(self, chip: Chip, logits: Logits, *, returns_weights: bool) -> Tiling:
        """Triton deals an unaligned row out to its threads one by one, and then spends most of its time summing it.

        It does better if the tile has the shape of the output's, whose rows are aligned. Such loads are not made
        ahead of time, so it takes a third program to hide them.
        """
        tiling, width = self.tiling(FORWARD, chip), self.block_width
        if _is_aligned(logits) or chip.interpreted or width * self.dtype.itemsize > 256:
            return tiling
        is_plain = len(_operands(logits)) == 1 and not returns_weights
        # Wider values would spill. Narrower ones need fewer registers than the limit, and would grow to fill it.
        fits_three = is_plain and width == 64 and self._may_limit_registers(chip)
        queries = min(tiling.queries, tiling.queries * 64 // width)
        return tiling._replace(queries=queries, keys=width, registers=REGISTERS_FOR_THREE if fits_three else None)

    def backward_tiling(self, chip: Chip) -> Tiling:
        """Tensor cores do best with 64 queries. Where registers are short, stages go first, and then queries."""
        tiling = self.tiling(BACKWARD, chip)
        if not self.has_aligned_rows and self.block_width * self.dtype.itemsize > 128 and not chip.interpreted:
            return tiling._replace(queries=min(tiling.queries, 32))
        return tiling._replace(stages=1) if self.precision(chip).by_terms.value and self.block_width <= 64 else tiling

    def precision(self, chip: Chip) -> Precision:
        tf32 = self.tf32 and chip.has_tf32
        by_terms = self.dtype == torch.float32 and chip.has_tensor_cores and not tf32
        return Precision(*map(constant, (TRITON_TYPES[self.dtype], tf32, by_terms)))

    def per_matrix(self, values: TensorSpec) -> TensorSpec:
        return broadcast_to(values, (*self.shape[:-2], *values.shape[-2:]))
