"""The two calls for attention in a model, whose results lie in memory as its next ops want them."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Result, Results
from gems_dropout.ops.fused.dropout_attention.formulas import DropoutAttentionBackward, DropoutAttentionCall
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.tiling.strides import dense_strides, memory_order, preserved_strides


def _in_order(result: Result | None, order: Ints | None) -> Result | None:
    return result._replace(strides=dense_strides(result.shape, order)) if result and order else result


def order_like(tensor: TensorSpec) -> Ints | None:
    """None unless its rows would stay whole."""
    strides = preserved_strides(tensor.shape, tensor.strides)
    return memory_order(strides) if strides[-1] == 1 else None


@dataclasses.dataclass
class GradientOrders:
    """Each has the dimensions from the outermost on. None means row-major."""

    input_order: Ints | None = None
    keys_order: Ints | None = None
    values_order: Ints | None = None

    @classmethod
    def like(cls, *factors: TensorSpec) -> dict[str, Any]:
        return vars(GradientOrders(*map(order_like, factors)))


@dataclasses.dataclass
class LaidOutBackward(GradientOrders, DropoutAttentionBackward[T]):
    def results(self) -> Sequence[Result | None]:
        return [*map(_in_order, super().results(), (self.input_order, self.keys_order, self.values_order, None))]


@dataclasses.dataclass
class LaidOutCall(GradientOrders, DropoutAttentionCall[T]):
    output_order: Ints | None = None

    def results(self) -> Sequence[Result | None]:
        return [*map(_in_order, super().results(), (self.output_order, None))]

    def backward(self, results: Results, needed: Collection[str]) -> LaidOutBackward:
        orders = {name: getattr(self, name) for name in GradientOrders.__match_args__}
        return LaidOutBackward(**vars(super().backward(results, needed)) | orders)
