"""The op's two calls, and what they compute in plain operations."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.common.checks import check_rank
from gems_dropout.ops.common.column_sums import column_sums
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments, BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.fused_dropout.activations import SLOPES, activated, activation_named
from gems_dropout.ops.fused.operands import check_operand, have_kernel_shapes, sum_dtype
from gems_dropout.runtime.floats import arithmetic_type, widened
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.tiling.strides import dense_strides, memory_order


@dataclasses.dataclass
class FusedDropoutBackward(BackwardCall, Generic[T]):
    grad: T
    input: T | None  # This and the bias are None without an activation.
    bias: T | None
    activation: str
    input_dtype: torch.dtype
    sum_columns: bool
    bias_dtype: torch.dtype | None = None
    order: Ints | None = None  # in memory, of the dimensions of the input's gradient
    input_has_bias: bool = False
    input_is_output: bool = False
    is_for_residual_alone: bool = False

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.grad.shape

    def results(self) -> tuple[Result | None, Result | None]:
        shape, bias_dtype = self.grad.shape, self.bias_dtype or arithmetic_type(self.input_dtype)
        strides = self.order and dense_strides(shape, self.order)
        return (
            None if self.is_for_residual_alone else Result(self.input_dtype, shape, strides),
            Result(bias_dtype, shape[-1:], is_sum=True) if self.sum_columns else None,
        )

    def formula(self: "FusedDropoutBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        grad = widened(self.grad)
        if self.input is not None:
            # An input that has its bias has no history of it, which a second derivative needs.
            bias = self.bias - self.bias.detach() if self.input_has_bias and self.bias is not None else self.bias
            grad = grad * SLOPES[self.activation](widened(self.input, bias))
        grad = drop(grad)
        return grad, column_sums(grad) if self.sum_columns else None

    def gradients(self, results: Results) -> dict[str, object]:
        grad_input, grad_bias = results
        return {"input": grad_input, "bias": grad_bias, "residual": self.grad}


@dataclasses.dataclass
class FusedDropoutCall(Arguments, ForwardCall, Generic[T]):
    input: T
    bias: T | None
    residual: T | None
    activation: str | None  # In a call it is one of `ACTIVATIONS`, or empty.
    output_strides: Ints | None = None
    input_has_bias: bool = False  # The bias then only gets its gradient.
    saves_output: bool = False  # After ReLU that tells both the slope and the mask.

    def check(self: "FusedDropoutCall[Tensor]") -> None:
        check_rank(self.input.shape, 1)
        check_operand("bias", self.bias, self.input, may_broadcast=True)
        check_operand("residual", self.residual, self.input, may_broadcast=True)
        activation_named(self.activation)

    def has_kernel_shapes(self: "FusedDropoutCall[Tensor]") -> bool:
        return have_kernel_shapes(self.input, self.residual, self.bias)

    def as_call(self) -> "FusedDropoutCall[T]":
        return self.replaced(activation=activation_named(self.activation))

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    def results(self) -> tuple[Result]:
        return (Result(sum_dtype(self.input, self.residual), self.input.shape, self.output_strides),)

    def formula(self: "FusedDropoutCall[Tensor]", drop: Drop) -> Results[Tensor]:
        return (widened(drop(activated(widened(self.input, self.bias), self.activation or "")), self.residual),)

    def needs_mask_again(self) -> bool:
        return not self.saves_output

    def backward(self, results: Results, needed: Collection[str]) -> FusedDropoutBackward:
        (output,), needs_bias, order = results, "bias" in needed, None
        if self.output_strides and isinstance(self.input, TensorSpec):
            order = tuple(range(len(self.input.shape))) if needs_bias else memory_order(self.input.strides)
        return FusedDropoutBackward(
            grad=None,  # type: ignore[type-var]
            input=(output if self.saves_output else self.input) if self.activation else None,
            bias=self.bias if self.activation and not self.saves_output else None,
            activation=self.activation or "",
            input_dtype=self.input.dtype,
            sum_columns=needs_bias,
            bias_dtype=None if self.bias is None else self.bias.dtype,
            order=order,
            input_has_bias=self.input_has_bias,
            input_is_output=self.saves_output,
            is_for_residual_alone=not needs_bias and "input" not in needed,
        )
