"""A call of one of SDPA's backends: its mask, and how stock lays out its results."""

import enum
import math
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.attending import Attention, Operands
from gems_dropout.ops.attention.problem import Problem
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.sdpa_streams import EfficientPattern, FlashPattern
from gems_dropout.rng.stock_stream import Revision, draw_fused, drawn_mask
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.plan import Draft, Ints, TensorSpec
from gems_dropout.tiling.strides import dense_strides, preserved_strides, row_major


class Backend(enum.Enum):
    """By their names in `SDPBackend`."""

    FLASH_ATTENTION = "flash"
    EFFICIENT_ATTENTION = "efficient"
    MATH = "math"


PATTERNS: dict[Backend, FlashPattern | EfficientPattern] = {
    Backend.FLASH_ATTENTION: FlashPattern(),
    Backend.EFFICIENT_ATTENTION: EfficientPattern(),
}


MATHS_SAVED_BYTES = 9  # for each weight: the softmax, the mask and the dropped softmax


class SdpaCall(NamedTuple):
    backend: Backend
    operands: Operands
    problem: Problem
    p: float
    scale: float
    revision: Revision = Revision.BLOCK_PER_VISIT  # of the dropout inside the math backend
    protects_any_bias: bool = False  # One of the scores' size is then copied too, unless stock saves it.

    @property
    def weight_count(self) -> int:
        return math.prod(self.problem.shape)

    @property
    def bytes_not_saved(self) -> int:
        return MATHS_SAVED_BYTES * self.weight_count * (self.backend is Backend.MATH and not in_checkpoint())

    @property
    def maths_weights(self) -> TensorSpec:
        """The tensor that the math backend drops."""
        return TensorSpec(0, torch.float32, self.problem.shape, row_major(self.problem.shape))

    def draw(self, draft: Draft, *, is_needed_again: bool = False) -> Mask:
        """Makes the plan advance the generator as stock does."""
        if pattern := PATTERNS.get(self.backend):
            advance = pattern.advance(self.problem.shape)
            mask = drawn_mask(draft, pattern, pattern.threshold(self.p), advance, is_needed_again)
        else:
            mask = draw_fused(draft, self.maths_weights, 1 - self.p, self.revision, is_needed_again=is_needed_again)
        return mask._replace(scale=1 / (1 - self.p))

    def attention(self, draft: Draft, mask: Mask) -> Attention:
        return Attention(draft, mask, self.problem, self.scale)

    def _empty(self, draft: Draft, like: TensorSpec, shape: Ints) -> TensorSpec:
        if self.backend is Backend.EFFICIENT_ATTENTION:
            strides = dense_strides(shape, (0, 2, 1, 3))
        elif self.backend is Backend.FLASH_ATTENTION and shape == like.shape:
            strides = preserved_strides(shape, like.strides)
        else:
            strides = row_major(shape)
        return draft.empty(like.dtype, shape, strides)

    def empty_output(self, draft: Draft) -> TensorSpec:
        return self._empty(draft, self.operands.queries, (*self.problem.shape[:-1], self.problem.width))

    def empty_gradients(self, draft: Draft, *, bias_strides: Ints | None) -> Operands:
        """Without the strides, the bias gets none."""
        queries, keys, values = (self._empty(draft, each, each.shape) for each in self.operands[:3])  # type: ignore[arg-type, union-attr]
        bias = self.operands.bias
        is_wanted = bias is not None and bias_strides is not None
        return Operands(queries, keys, values, draft.empty(bias.dtype, bias.shape, bias_strides) if is_wanted else None)  # type: ignore[arg-type, union-attr]
