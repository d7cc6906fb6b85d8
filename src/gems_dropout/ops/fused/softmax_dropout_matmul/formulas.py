"""The explicit op's arguments and its two calls, and what they compute in plain operations.

Backward computes the softmax again, from the scores and from each row's `tops` and `inverses`.
"""

import dataclasses
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.attention.problem import MAX_WIDTH
from gems_dropout.ops.attention.tiles import INT16_STEPS
from gems_dropout.ops.common.checks import broadcast_together, broadcasts, check_floating, is_distributed
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import Arguments, BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.operands import check_pairing
from gems_dropout.rng.bit_words import KEPT
from gems_dropout.runtime.floats import uses_tf32, widened


def logits_type(scores: T, bias: T | None) -> torch.dtype:
    is_promoting = bias is not None and len(bias.shape) > 0
    return torch.promote_types(scores.dtype, bias.dtype) if is_promoting else scores.dtype  # type: ignore[union-attr]


def plain_logits(scores: Tensor, scale: float, bias: Tensor | None) -> Tensor:
    scores = scores if scale == 1 else scores * scale
    if bias is None:
        return scores
    return torch.where(bias, scores, -math.inf) if bias.dtype == torch.bool else scores + bias


def precise_results(output: Result) -> tuple[Result, Result]:
    """The steps and units of `PreciseOutput`."""
    steps_type = torch.int16 if output.dtype.itemsize == 2 else output.dtype
    return Result(steps_type, output.shape), Result(torch.float32, output.shape[:-1])


def through_softmax(softmax: Tensor, grad: Tensor) -> Tensor:
    return softmax * (grad - (softmax * grad).sum(-1, keepdim=True) / softmax.sum(-1, keepdim=True))


def _like(tensor: T | None, is_needed: bool) -> Result | None:
    return Result(tensor.dtype, tensor.shape) if is_needed and tensor is not None else None


def have_kernel_shapes(scores: T, values: T, bias: T | None) -> bool:
    if len(scores.shape) < 2 or len(values.shape) < 2 or values.shape[-2] != scores.shape[-1]:
        return False
    is_regular = broadcasts(values.shape[:-2], scores.shape[:-2]) and (
        bias is None or broadcasts(bias.shape, scores.shape)
    )
    return is_regular and 0 < values.shape[-1] <= MAX_WIDTH and scores.dtype != torch.float64


@dataclasses.dataclass
class AttentionBackward(BackwardCall, Generic[T]):
    grad: T
    grad_weights: T | None
    input: T
    values: T
    bias: T | None
    tops: T
    inverses: T
    steps: T
    units: T
    scale: float
    dtype: torch.dtype
    input_needs_grad: bool
    values_need_grad: bool
    bias_needs_grad: bool
    tf32: bool = False

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    def results(self) -> Sequence[Result | None]:
        return (
            _like(self.input, self.input_needs_grad),
            _like(self.values, self.values_need_grad),
            _like(self.bias, self.bias_needs_grad),
        )

    def completed(self) -> "AttentionBackward[T]":
        return self.replaced(tf32=uses_tf32(self.dtype))

    def without_plan(self: "AttentionBackward[Tensor]") -> "AttentionBackward[Tensor]":
        if self.grad is not None:
            return self
        return self.replaced(grad=torch.zeros_like(self.steps, dtype=self.dtype), values_need_grad=False)

    def formula(self: "AttentionBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        # From the scores and not from what is saved of each row, which a second derivative would take for constants.
        bias, softmax = self.bias, widened(plain_logits(self.input, self.scale, self.bias)).softmax(-1)
        grad, values = widened(self.grad), widened(self.values.to(self.dtype))
        grad_logits = through_softmax(softmax, drop(widened(grad @ values.mT, self.grad_weights)))
        if bias is not None and bias.dtype == torch.bool:
            grad_logits = torch.where(bias, grad_logits, 0.0)
        grad_values = widened(drop(softmax).mT @ grad).sum_to_size(values.shape)
        grad_bias = grad_logits.sum_to_size(bias.shape) if bias is not None and self.bias_needs_grad else None
        return grad_logits * self.scale, grad_values, grad_bias

    def gradients(self, results: Results) -> dict[str, object]:
        grad_input, grad_values, grad_bias = results
        return {"input": grad_input, "values": grad_values if self.values_need_grad else None, "bias": grad_bias}


@dataclasses.dataclass
class AttentionCall(ForwardCall, Generic[T]):
    input: T  # the scores
    values: T
    bias: T | None
    scale: float
    dtype: torch.dtype  # of the product's factors and of the output
    weights_dtype: torch.dtype | None  # None if they are not returned
    keeps_rows: bool = False
    tf32: bool = False

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.input.shape

    def completed(self) -> "AttentionCall[T]":
        return self.replaced(tf32=uses_tf32(self.dtype))

    def results(self) -> Sequence[Result | None]:
        shape = self.input.shape
        output, per_row = Result(self.dtype, (*shape[:-1], self.values.shape[-1])), Result(torch.float32, shape[:-1])
        kept = (per_row, per_row, *precise_results(output)) if self.keeps_rows else (None,) * 4
        return output, Result(self.weights_dtype, shape) if self.weights_dtype else None, *kept

    def formula(self: "AttentionCall[Tensor]", drop: Drop) -> Results[Tensor]:
        logits = widened(plain_logits(self.input, self.scale, self.bias))
        weights = drop(logits.softmax(-1))
        output = weights @ widened(self.values.to(self.dtype))
        if not self.keeps_rows:
            return output, weights, None, None, None, None
        logits, unscaled = logits.detach(), widened(output.detach()) * (KEPT.value / (drop.scale or 1))
        tops = logits.amax(-1).nan_to_num(nan=math.nan, posinf=math.inf, neginf=0)
        inverses = (logits - tops[..., None]).exp().sum(-1).reciprocal()
        if self.dtype.itemsize > 2:
            return output, weights, tops, inverses, unscaled, torch.ones_like(tops)
        units = unscaled.abs().amax(-1) / INT16_STEPS.value
        return output, weights, tops, inverses, (unscaled / units[..., None]).nan_to_num(0, 0, 0).round(), units

    def backward(self, results: Results, needed: Collection[str]) -> AttentionBackward:
        _, _, tops, inverses, steps, units = results
        return AttentionBackward(
            grad=None,  # type: ignore[type-var]
            grad_weights=None,
            input=self.input,
            values=self.values,
            bias=self.bias,
            tops=tops,
            inverses=inverses,
            steps=steps,
            units=units,
            scale=self.scale,
            dtype=self.dtype,
            input_needs_grad="input" in needed,
            values_need_grad="values" in needed,
            bias_needs_grad="bias" in needed,
            tf32=self.tf32,
        )


def _check_beside(name: str, tensor: Tensor, scores: Tensor) -> None:
    check_pairing(name, tensor, scores)
    if is_distributed(scores) and not is_distributed(tensor):
        raise ValueError(f"scores is a DTensor, so {name} must be one too")


def _check_broadcast(name: str, shape: Sequence[int], with_shape: Sequence[int]) -> None:
    if not broadcast_together(shape, with_shape):
        raise ValueError(f"{name} {tuple(shape)} does not broadcast with {tuple(with_shape)}")


@dataclasses.dataclass
class AttentionArguments(Arguments, Generic[T]):
    input: T
    values: T
    bias: T | None
    scale: float | None
    return_weights: bool
    autocast: torch.dtype | None
    widens_softmax: bool  # as a GPU's autocast does
    tf32: bool

    def check(self: "AttentionArguments[Tensor]") -> None:
        scores, values, bias = self.input, self.values, self.bias
        check_floating("values", values)
        for name, tensor in (("scores", scores), ("values", values)):
            if tensor.dim() < 2:
                raise ValueError(f"{name} needs at least 2 dimensions, but has the shape {tuple(tensor.shape)}")
        if values.shape[-2] != scores.shape[-1]:
            raise ValueError(f"values must have a row for each of {scores.shape[-1]} keys, but has {values.shape[-2]}")
        _check_broadcast("values' batch shape", values.shape[:-2], scores.shape[:-2])
        _check_beside("values", values, scores)
        if self.scale is not None and not isinstance(self.scale, (float, int, torch.SymFloat, numbers.Real)):
            raise TypeError(f"scale must be a number, but got {type(self.scale).__name__}")
        if bias is not None:
            if not (isinstance(bias, Tensor) and bias.dtype == torch.bool):
                check_floating("bias", bias)
            _check_broadcast("bias's shape", bias.shape, scores.shape)
            _check_broadcast("bias's batch shape", bias.shape[:-2], values.shape[:-2])
            if bias.dim() > 0 and scores.shape[-1] == 1 and bias.shape[-1] != 1:
                raise ValueError(f"bias of shape {tuple(bias.shape)} has more keys than scores")
            _check_beside("bias", bias, scores)
        if is_distributed(scores) and any(each.is_shard(scores.dim() - 1) for each in scores.placements):  # type: ignore[attr-defined]
            raise ValueError("scores is sharded on its last dimension, which the softmax needs whole")

    def has_kernel_shapes(self) -> bool:
        return have_kernel_shapes(self.input, self.values, self.bias)

    @property
    def softmax_dtype(self) -> torch.dtype:
        return torch.float32 if self.widens_softmax else logits_type(self.input, self.bias)

    def as_call(self) -> AttentionCall[T]:
        return AttentionCall(
            input=self.input,
            values=self.values,
            bias=self.bias,
            scale=1.0 if self.scale is None else float(self.scale),
            dtype=self.autocast or self.values.dtype,
            weights_dtype=self.softmax_dtype if self.return_weights else None,
            tf32=self.tf32,
        )
