"""The op's arguments and its two calls, and what they compute in plain operations.

`total` is the sum before the norm, and `moments` has each row's mean and inverse deviation.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.common.checks import check_choice, check_rank
from gems_dropout.ops.common.column_sums import column_sums
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments, BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.dropout_add_norm.kernels import FP16_LIMIT, SHRINKAGE
from gems_dropout.ops.fused.operands import check_operand, have_kernel_shapes, sum_dtype
from gems_dropout.runtime.floats import FLOAT_TYPES, arithmetic_type, widened

NORMS = ("layer", "rms")


def _parameters(input_scale: object) -> tuple[str, ...]:
    """In the order of their gradients' sums."""
    return "weight", "bias", "input_bias" if input_scale is None else "input_scale"


def check_norm_settings(norm: object, eps: float, out_dtype: object) -> None:
    check_choice("norm", norm, NORMS)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but got {eps}")
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOAT_TYPES):
        raise TypeError(f"out_dtype must be a floating-point dtype of 16, 32 or 64 bits, but got {out_dtype}")


def _normalise(total: Tensor, eps: float, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised rows, their means and their inverse deviations."""
    mean = total.mean(-1, keepdim=True) if centred else total.new_zeros((*total.shape[:-1], 1))
    total = total - mean
    inverse_deviation = (total.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal()
    return total * inverse_deviation, mean, inverse_deviation


def _scaled_rows(total: Tensor, chosen: Tensor, factor: float) -> Tensor:
    """The `chosen` rows times `factor`, which only says how they are stored, so gradients pass unchanged."""
    values = total.detach()
    return torch.where(chosen, values * factor + (total - values), total)


@dataclasses.dataclass
class NormBackward(BackwardCall, Generic[T]):
    grad: T
    grad_total: T | None
    total: T
    moments: T
    weight: T
    eps: float
    centred: bool
    residual_dtype: torch.dtype | None  # None if the residual needs no gradient
    sums: int  # how many of the parameters' gradients are summed
    input_dtype: torch.dtype | None = None
    # Given these, each parameter's gradient is a result of its own. Otherwise one result has them all.
    parameter_dtypes: tuple[torch.dtype | None, ...] = ()
    input_scale: T | None = None  # Its gradient takes the place of `input_bias`'s.
    input: T | None = None  # None unless the scale needs a gradient
    is_for_total_alone: bool = False  # The norm's parameters then get no gradient, which is not the same as zeros.

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.grad.shape

    def results(self) -> Sequence[Result | None]:
        shape, width = self.grad.shape, self.grad.shape[-1]
        return (
            Result(self.input_dtype or self.grad.dtype, shape),
            Result(self.residual_dtype, shape) if self.residual_dtype else None,
            None if self.parameter_dtypes else Result(self.moments.dtype, (self.sums, width), is_sum=True),
            *[Result(dtype, (width,), is_sum=True) if dtype else None for dtype in self.parameter_dtypes],
        )

    def without_plan(self: "NormBackward[Tensor]") -> "NormBackward[Tensor]":
        """The library op gives the input's gradient in the dtype of `grad`."""
        grad = torch.zeros_like(self.total, dtype=self.input_dtype) if self.grad is None else self.grad
        grad = grad if grad.dtype == self.input_dtype else widened(grad)
        return self.replaced(grad=grad, parameter_dtypes=(), is_for_total_alone=self.grad is None)

    def formula(self: "NormBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        total = widened(self.total)
        if self.total.dtype == torch.float16:
            total = _scaled_rows(total, self.moments[..., 1:] < 0, SHRINKAGE.value)
        # From `total` and not the saved moments, which a second derivative would take for constants.
        normed, _, inverse_deviation = _normalise(total, self.eps, self.centred)
        grad = widened(self.grad)
        weighted = grad * self.weight
        projection = normed * (weighted * normed).mean(-1, keepdim=True)
        if self.centred:
            projection = projection + weighted.mean(-1, keepdim=True)
        grad_total = widened((weighted - projection) * inverse_deviation, self.grad_total)
        dropped = drop(grad_total)
        terms = grad * normed, grad, dropped if self.input is None else dropped * self.input
        sums = torch.stack([column_sums(each) for each in terms[: self.sums]])
        return dropped if self.input_scale is None else dropped * self.input_scale, grad_total, sums

    def gradients(self, results: Results) -> dict[str, object]:
        grad_input, grad_residual, together, *apart = results
        per_column = apart if together is None else together.unbind()
        named = dict(zip(_parameters(self.input_scale), per_column, strict=False))
        unused = {"weight": None, "bias": None} if self.is_for_total_alone else {}
        return {"input": grad_input, "residual": grad_residual, **named, **unused}


@dataclasses.dataclass
class NormCall(ForwardCall, Generic[T]):
    input: T
    residual: T | None
    weight: T
    bias: T | None
    input_bias: T | None
    eps: float
    centred: bool
    total_dtype: torch.dtype
    keep_total: bool
    output_dtype: torch.dtype | None = None
    is_total_private: bool = False  # Only backward reads it, so rows that fp16 cannot hold may be shrunk.
    input_scale: T | None = None  # for each column, in place of `input_bias`. Only `fuse` gives one.

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    @property
    def shrinks(self) -> bool:
        return self.is_total_private and self.total_dtype == torch.float16

    def results(self) -> Sequence[Result | None]:
        shape, dtype = self.input.shape, self.input.dtype
        kept = Result(self.total_dtype, shape), Result(arithmetic_type(dtype), (*shape[:-1], 2))
        return Result(self.output_dtype or dtype, shape), *(kept if self.keep_total else (None, None))

    def formula(self: "NormCall[Tensor]", drop: Drop) -> Results[Tensor]:
        total = widened(drop(widened(self.input, self.input_bias)), self.residual)
        normed, mean, inverse_deviation = _normalise(total, self.eps, self.centred)
        if self.shrinks:
            is_large = mean.abs() + math.sqrt(total.shape[-1]) / inverse_deviation > FP16_LIMIT.value
            total = _scaled_rows(total, is_large, 1 / SHRINKAGE.value)
            inverse_deviation = torch.where(is_large, -inverse_deviation, inverse_deviation)
        return widened(normed * self.weight, self.bias), total, torch.cat([mean, inverse_deviation], -1).detach()

    def backward(self, results: Results, needed: Collection[str]) -> NormBackward:
        _, total, moments = results
        dtypes, parameters = {name: getattr(self, name).dtype for name in needed}, _parameters(self.input_scale)
        return NormBackward(
            grad=None,  # type: ignore[type-var]
            grad_total=None,
            total=total,
            moments=moments,
            weight=self.weight,
            eps=self.eps,
            centred=self.centred,
            residual_dtype=dtypes.get("residual"),
            sums=3 if parameters[2] in needed else 2 if "bias" in needed else 1,
            input_dtype=self.input.dtype,
            parameter_dtypes=tuple([dtypes.get(name) for name in parameters]),
            input_scale=self.input_scale,
            input=self.input if "input_scale" in needed else None,
        )


@dataclasses.dataclass
class NormArguments(Arguments, Generic[T]):
    input: T
    residual: T | None
    weight: T | None
    bias: T | None
    input_bias: T | None
    norm: str
    eps: float
    prenorm: bool
    residual_in_fp32: bool
    out_dtype: torch.dtype | None

    def check(self: "NormArguments[Tensor]") -> None:
        input = self.input
        check_rank(input.shape, 1)
        check_norm_settings(self.norm, self.eps, self.out_dtype)
        for name, tensor in (("residual", self.residual), ("input_bias", self.input_bias)):
            check_operand(name, tensor, input, may_broadcast=True)
            if tensor is not None and tensor.dim() > 0 and input.shape[-1] == 1 and tensor.shape[-1] != 1:
                raise ValueError(f"{name} of shape {tuple(tensor.shape)} would widen the rows that are normalised")
        check_operand("weight", self.weight, input, may_broadcast=False)
        check_operand("bias", self.bias, input, may_broadcast=False)

    def has_kernel_shapes(self: "NormArguments[Tensor]") -> bool:
        return self.weight is not None and have_kernel_shapes(self.input, self.residual, self.input_bias)

    def as_call(self) -> NormCall[T]:
        assert self.weight is not None
        total_dtype = sum_dtype(self.input, self.residual)
        return NormCall(
            input=self.input,
            residual=self.residual,
            weight=self.weight,
            bias=self.bias,
            input_bias=self.input_bias,
            eps=float(self.eps),
            centred=self.norm == "layer",
            total_dtype=arithmetic_type(total_dtype) if self.residual_in_fp32 else total_dtype,
            keep_total=bool(self.prenorm),
            output_dtype=self.out_dtype,
        )
