"""The op's two calls, and what they compute in plain operations."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor

from gems_dropout.ops.common.checks import check_floating, check_rank
from gems_dropout.ops.common.column_sums import column_sums
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments, BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.operands import check_pairing
from gems_dropout.runtime.floats import arithmetic_type, uses_tf32, widened


@dataclasses.dataclass
class LinearBackward(BackwardCall, Generic[T]):
    grad: T
    input: T | None  # None if the weight needs no gradient
    weight: T
    input_dtype: torch.dtype | None  # None if the input needs none
    sum_columns: bool
    tf32: bool = False
    bias_dtype: torch.dtype | None = None

    @property
    def mask_shape(self) -> Sequence[int]:
        return *self.grad.shape[:-1], self.weight.shape[1]

    def results(self) -> Sequence[Result | None]:
        bias_dtype = self.bias_dtype or arithmetic_type(self.grad.dtype)
        return (
            Result(self.input_dtype, self.mask_shape) if self.input_dtype else None,
            None if self.input is None else Result(self.weight.dtype, self.weight.shape, is_sum=True),
            Result(bias_dtype, self.grad.shape[-1:], is_sum=True) if self.sum_columns else None,
        )

    def completed(self) -> "LinearBackward[T]":
        return self.replaced(tf32=uses_tf32(self.grad.dtype))

    def formula(self: "LinearBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        grad, grad_weight = widened(self.grad), None
        grad_input = drop(grad @ self.weight.to(grad.dtype))
        if self.input is not None:
            grad_weight = torch.tensordot(grad, drop(self.input.to(grad.dtype)), [list(range(grad.dim() - 1))] * 2)
        return grad_input, grad_weight, column_sums(grad) if self.sum_columns else None

    def gradients(self, results: Results) -> dict[str, object]:
        return dict(zip(("input", "weight", "bias"), results, strict=True))


@dataclasses.dataclass
class LinearCall(Arguments, ForwardCall, Generic[T]):
    input: T
    weight: T
    bias: T | None
    dtype: torch.dtype  # of the factors and of the output
    tf32: bool = False

    def check(self: "LinearCall[Tensor]") -> None:
        input, weight, bias = self.input, self.weight, self.bias
        check_rank(input.shape, 1)
        check_floating("weight", weight)
        if weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
            raise ValueError(f"weight must have the shape (outputs, {input.shape[-1]}), but has {tuple(weight.shape)}")
        check_pairing("weight", weight, input)
        if bias is not None:
            check_floating("bias", bias)
            if bias.shape != weight.shape[:1]:
                raise ValueError(f"bias must have the shape {tuple(weight.shape[:1])}, but has {tuple(bias.shape)}")
            check_pairing("bias", bias, input)

    def completed(self) -> "LinearCall[T]":
        return self.replaced(tf32=uses_tf32(self.dtype))

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    def results(self) -> tuple[Result]:
        return (Result(self.dtype, (*self.input.shape[:-1], self.weight.shape[0])),)

    def formula(self: "LinearCall[Tensor]", drop: Drop) -> Results[Tensor]:
        hidden, bias = drop(widened(self.input)).to(self.dtype), None if self.bias is None else self.bias.to(self.dtype)
        return (F.linear(hidden, self.weight.to(self.dtype), bias),)

    def backward(self, results: Results, needed: Collection[str]) -> LinearBackward:
        return LinearBackward(
            grad=None,  # type: ignore[type-var]
            input=self.input if "weight" in needed else None,
            weight=self.weight,
            input_dtype=self.input.dtype if "input" in needed else None,
            sum_columns="bias" in needed,
            tf32=self.tf32,
            bias_dtype=None if self.bias is None else self.bias.dtype,
        )
