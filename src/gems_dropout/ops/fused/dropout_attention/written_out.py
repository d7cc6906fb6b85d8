"""The two calls that `fuse` makes for attention that a model writes out: with a second bias, and a fill after both."""

import dataclasses
from collections.abc import Collection
from typing import Any, Generic

from torch import Tensor

from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Drop, Results
from gems_dropout.ops.fused.dropout_attention.formulas import for_each_head, logits_of
from gems_dropout.ops.fused.dropout_attention.laid_out import LaidOutBackward, LaidOutCall
from gems_dropout.runtime.floats import widened


@dataclasses.dataclass
class _Steps(Generic[T]):
    """`attending.WrittenOut` describes them."""

    second_bias: T | None = None
    seen: T | None = None
    filler: float = 0.0
    rounds_sums: bool = False

    def logits(self: Any) -> Tensor:
        logits = widened(logits_of(self), self.second_bias)
        logits = widened(logits.to(self.input.dtype)) if self.rounds_sums else logits
        return logits if self.seen is None else logits.where(self.seen, self.filler)


@dataclasses.dataclass
class WrittenOutBackward(_Steps[T], LaidOutBackward[T]):
    def softmax(self) -> Tensor:
        return self.logits().softmax(-1)

    def unless_filled(self: "WrittenOutBackward[Tensor]", grad_logits: Tensor) -> Tensor:
        return grad_logits if self.seen is None else grad_logits.where(self.seen, 0)


@dataclasses.dataclass
class WrittenOutCall(_Steps[T], LaidOutCall[T]):
    def formula(self: "WrittenOutCall[Tensor]", drop: Drop) -> Results[Tensor]:
        logits, values = self.logits(), for_each_head(widened(self.values), self.input.shape[-3:-2])
        return drop(logits.softmax(-1)) @ values, logits.logsumexp(-1)

    def backward(self, results: Results, needed: Collection[str]) -> WrittenOutBackward:
        steps = {name: getattr(self, name) for name in _Steps.__match_args__}
        return WrittenOutBackward(**vars(super().backward(results, needed)), **steps)
