"""The op's two calls, and what they compute in plain operations."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.common.column_sums import column_sums
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.runtime.floats import widened
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.tiling.strides import row_major

COPIED = ("input", "down", "up", "weight")  # Where a product takes a copy of one of these, the copy is saved.
_DIFFERENTIATED = (*COPIED, "bias")


def stored_type(input_type: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """In which the input is saved and the base multiplies it, given the adapter's dtype."""
    return dtype if dtype.itemsize == 2 else input_type


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    return torch.tensordot(left, right.to(left.dtype), [list(range(left.dim() - 1))] * 2)


def _sum(*terms: Tensor | None) -> Tensor | None:
    present = [widened(each) for each in terms if each is not None]
    return sum(present[1:], present[0]) if present else None


@dataclasses.dataclass
class LoraBackward(BackwardCall, Generic[T]):
    grad: T
    input: T | None  # None if neither `down` nor `weight` needs a gradient
    hidden: T | None  # None if `up` needs none
    down: T
    up: T
    weight: T | None  # None if the input needs none, or the base is not part of the call
    scaling: float
    tf32: bool
    output_shape: Ints
    output_dtype: torch.dtype
    # Of the gradients. None for one that is not needed.
    input_dtype: torch.dtype | None
    down_dtype: torch.dtype | None
    up_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    bias_dtype: torch.dtype | None
    # These come only in a second derivative.
    grad_hidden: T | None = None
    grad_input_copy: T | None = None
    grad_down_copy: T | None = None
    grad_up_copy: T | None = None
    grad_weight_copy: T | None = None

    @property
    def mask_shape(self) -> Sequence[int]:
        return *self.output_shape[:-1], self.down.shape[1]

    @property
    def gradients_of_copies(self) -> Results[T]:
        return [getattr(self, f"grad_{name}_copy") for name in COPIED]

    def results(self) -> Sequence[Result | None]:
        outputs, inputs = self.up.shape[0], self.down.shape[1]
        shapes = (self.mask_shape, self.down.shape, self.up.shape, (outputs, inputs), (outputs,))
        dtypes = [getattr(self, f"{name}_dtype") for name in _DIFFERENTIATED]
        return [dtype and Result(dtype, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]

    def without_plan(self: "LoraBackward[Tensor]") -> "LoraBackward[Tensor]":
        if self.grad is not None:
            return self
        return self.replaced(grad=self.up.new_zeros(self.output_shape, dtype=self.output_dtype))

    def formula(self: "LoraBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        grad, input, dtype = self.grad, self.input, self.down.dtype
        grad_update = grad.to(dtype) * self.scaling
        grad_hidden = widened(grad_update @ self.up, self.grad_hidden).to(dtype)
        through_base = None if self.weight is None else grad @ self.weight
        through_products = (
            _sum(drop(widened(grad_hidden @ self.down)), through_base),
            None if input is None else _outer_sum(grad_hidden, drop(widened(input))),
            None if self.hidden is None else _outer_sum(grad_update, self.hidden),
            _outer_sum(grad, input) if input is not None and self.weight_dtype else None,
        )
        return *map(_sum, through_products, self.gradients_of_copies), column_sums(widened(grad))

    def gradients(self, results: Results) -> dict[str, object]:
        return dict(zip(_DIFFERENTIATED, results, strict=True), addend=self.grad)


@dataclasses.dataclass
class LoraCall(ForwardCall, Generic[T]):
    """It has either the base's `weight` and `bias`, or as its `addend` what the base has made of the input."""

    input: T
    down: T
    up: T
    weight: T | None
    bias: T | None
    addend: T | None
    scaling: float
    dtype: torch.dtype  # of the adapter's products
    tf32: bool

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    @property
    def output(self) -> Result:
        dtype = stored_type(self.input.dtype, self.dtype) if self.addend is None else self.addend.dtype
        return Result(dtype, (*self.input.shape[:-1], self.up.shape[0]))

    def results(self: "LoraCall[TensorSpec]") -> Sequence[Result | None]:
        def copy(of: TensorSpec | None, dtype: torch.dtype, is_forced: bool = False) -> Result | None:
            return Result(dtype, of.shape, is_returned=False) if of and (is_forced or of.dtype != dtype) else None

        down, stored = self.down, stored_type(self.input.dtype, self.dtype)
        return (
            self.output,
            Result(self.dtype, (*self.input.shape[:-1], down.shape[0]), is_returned=False),
            copy(self.input, stored),
            copy(down, self.dtype, down.strides != row_major(down.shape)),
            copy(self.up, self.dtype),
            copy(self.weight, stored),
        )

    def formula(self: "LoraCall[Tensor]", drop: Drop) -> Results[Tensor]:
        stored = stored_type(self.input.dtype, self.dtype)
        input, down, up = self.input.to(stored), self.down.to(self.dtype), self.up.to(self.dtype)
        hidden = (drop(widened(input)) @ widened(down).T).to(self.dtype)
        base = self.addend if self.weight is None else widened(input @ self.weight.to(stored).T, self.bias)
        return widened(widened(hidden) @ widened(up).T * self.scaling, base), hidden, input, down, up, self.weight

    def as_taken(self, copies: Results) -> "LoraCall[T]":
        """With each copy in its original's place."""
        return self.replaced(**{name: each for name, each in zip(COPIED, copies, strict=True) if each is not None})

    def backward(self, results: Results, needed: Collection[str]) -> LoraBackward:
        _, hidden, *copies = results
        taken = self.as_taken(copies)
        return LoraBackward(
            grad=None,  # type: ignore[type-var]
            input=taken.input if "down" in needed or "weight" in needed else None,
            hidden=hidden if "up" in needed else None,
            down=taken.down,
            up=taken.up,
            weight=taken.weight if "input" in needed else None,
            scaling=self.scaling,
            tf32=self.tf32,
            output_shape=tuple(self.output.shape),
            output_dtype=self.output.dtype,
            **{f"{name}_dtype": getattr(self, name).dtype if name in needed else None for name in _DIFFERENTIATED},
        )
