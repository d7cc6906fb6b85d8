"""The sizes of the kernels' tiles."""

from typing import NamedTuple

import torch

from gems_dropout.ops.common.products import LARGE_SHARED_BYTES, LEAST_BLOCK
from gems_dropout.ops.fused.softmax_dropout_matmul.logits import Logits
from gems_dropout.ops.fused.softmax_dropout_matmul.tiles import Precision
from gems_dropout.rng.bit_words import WORD
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import Chip, Ints, TensorSpec
from gems_dropout.tiling.batches import broadcast_to
from gems_dropout.tiling.strides import next_power_of_2

MAX_WIDTH = 256  # of the values


class Tiling(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int = 4

    def fitted(self, chip: Chip, logits: Logits) -> "Tiling":
        """Each stage holds a tile of each operand. A third of the shared memory is left for the rest."""
        operands = filter(None, (logits.scores, logits.bias, logits.second_bias, logits.filling.mask))
        stage_bytes = self.queries * self.keys * max(sum(each.pointer.dtype.itemsize for each in operands), 1)
        return self._replace(stages=max(min(self.stages, chip.shared_memory_bytes * 2 // 3 // stage_bytes), 1))


# By the most bytes in a row of the values' tile, which counts as at least 64 wide.
FORWARD = {128: Tiling(64, 64, stages=3), 256: Tiling(64, 64, stages=2), 1024: Tiling(64, 32, stages=2)}
BACKWARD = {
    128: Tiling(64, 64, stages=3),
    256: Tiling(32, 64, stages=2),
    512: Tiling(32, 32, stages=2),
    1024: Tiling(16, 32, stages=2),
}
ON_A_SMALL_CHIP = {128: Tiling(64, 64, stages=1), 512: Tiling(32, 32, stages=1), 1024: Tiling(16, 32, stages=1)}
INTERPRETED = Tiling(128, 128, stages=1)


class Problem(NamedTuple):
    shape: Ints  # of the weights, as the product takes them
    width: int
    dtype: torch.dtype  # of the product
    tf32: bool

    @property
    def block_width(self) -> int:
        return max(next_power_of_2(self.width), WORD.value)

    def tiling(self, tilings: dict[int, Tiling], chip: Chip) -> Tiling:
        """No larger than a matrix needs."""
        tilings = tilings if chip.shared_memory_bytes >= LARGE_SHARED_BYTES else ON_A_SMALL_CHIP
        tiling = next(each for most, each in tilings.items() if max(self.block_width, 64) * self.dtype.itemsize <= most)
        tiling, (queries, keys) = INTERPRETED if chip.interpreted else tiling, map(next_power_of_2, self.shape[-2:])
        queries, keys = min(tiling.queries, max(queries, LEAST_BLOCK)), min(tiling.keys, max(keys, WORD.value))
        return tiling._replace(queries=queries, keys=keys)

    def forward_tiling(self, chip: Chip, *, is_aligned: bool) -> Tiling:
        """Triton deals an unaligned row out to its threads one by one, and then spends most of its time summing it.

        It does better if the tile has the shape of the output's, whose rows are aligned.
        """
        tiling, width = self.tiling(FORWARD, chip), self.block_width
        if is_aligned or chip.interpreted or width * self.dtype.itemsize > 256:
            return tiling
        return tiling._replace(queries=min(tiling.queries, tiling.queries * 64 // width), keys=width)

    def precision(self, chip: Chip) -> Precision:
        tf32 = self.tf32 and chip.has_tf32
        by_terms = self.dtype == torch.float32 and chip.has_tensor_cores and not tf32
        return Precision(*map(constant, (TRITON_TYPES[self.dtype], tf32, by_terms)))

    def per_matrix(self, values: TensorSpec) -> TensorSpec:
        return broadcast_to(values, (*self.shape[:-2], *values.shape[-2:]))
