"""The two calls that `fuse` makes for attention that a model writes out: with a second bias, and a fill after both."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Generic

from torch import Tensor

from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Result, Results
from gems_dropout.ops.fused.dropout_attention.formulas import DropoutAttentionBackward, DropoutAttentionCall, logits_of
from gems_dropout.runtime.floats import widened
from gems_dropout.runtime.plan import Ints


@dataclasses.dataclass
class _Steps(Generic[T]):
    """`attending.WrittenOut` describes the first four."""

    second_bias: T | None = None
    seen: T | None = None
    filler: float = 0.0
    rounds_sums: bool = False
    gradient_strides: Sequence[Ints | None] = ()  # of the queries, the keys and the values


@dataclasses.dataclass
class WrittenOutBackward(_Steps[T], DropoutAttentionBackward[T]):
    def results(self) -> Sequence[Result | None]:
        pairs = zip(super().results(), (*self.gradient_strides, None), strict=True)
        return [result and result._replace(strides=strides) for result, strides in pairs]

    def softmax(self: "WrittenOutBackward[Tensor]") -> Tensor:
        logits = widened(logits_of(self), self.second_bias)
        logits = widened(logits.to(self.input.dtype)) if self.rounds_sums else logits
        return (logits if self.seen is None else logits.where(self.seen, self.filler)).softmax(-1)

    def unless_filled(self: "WrittenOutBackward[Tensor]", grad_logits: Tensor) -> Tensor:
        return grad_logits if self.seen is None else grad_logits.where(self.seen, 0)


@dataclasses.dataclass
class WrittenOutCall(_Steps[T], DropoutAttentionCall[T]):
    output_strides: Ints | None = None

    def results(self) -> Sequence[Result | None]:
        output, logsumexp = super().results()
        return output and output._replace(strides=self.output_strides), logsumexp

    def backward(self, results: Results, needed: Collection[str]) -> WrittenOutBackward:
        steps = {each.name: getattr(self, each.name) for each in dataclasses.fields(_Steps)}
        return WrittenOutBackward(**vars(super().backward(results, needed)), **steps)
