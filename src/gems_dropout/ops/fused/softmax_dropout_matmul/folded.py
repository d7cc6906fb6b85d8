"""The two calls that `fuse` makes. They fold in more steps, and save what stock saves: the softmax, and not the scores.

The program may thus write its scores and biases. The saved softmax's sign is the mask, so backward draws nothing.
A `frame` is the shape that the scores had, between views, when an operand met them.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.ops.fused.softmax_dropout_matmul.formulas import precise_results, through_softmax
from gems_dropout.runtime.floats import widened
from gems_dropout.runtime.plan import Ints
from gems_dropout.tiling.strides import cdiv
from gems_dropout.tiling.vectors import MAX_WIDTH

_DIFFERENTIATED = ("input", "values", "bias", "second_bias")


@dataclasses.dataclass
class Folding:
    """All of a call that is no tensor. `logits.py` describes those of the logits."""

    shape: Ints  # of the weights, as the product takes them
    scale: float
    bias_frame: Ints
    second_bias_frame: Ints
    mask_frame: Ints
    fills_if: bool
    fills_first: bool
    filler: float
    narrow_steps: int
    weights_shape: Ints
    weights_dtype: torch.dtype | None  # None if they are not returned
    dtype: torch.dtype  # of the product
    tf32: bool
    has_changing_lengths: bool

    def problem(self, width: int) -> Problem:
        return Problem(self.shape, width, self.dtype, self.tf32, has_changing_lengths=self.has_changing_lengths)


@dataclasses.dataclass
class FoldedBackward(BackwardCall, Generic[T]):
    grad: T
    grad_weights: T | None
    grad_signed: T | None  # in a second derivative
    signed: T
    # The next four are None if only the values need a gradient.
    values: T | None
    mask: T | None
    precise_steps: T | None
    precise_units: T | None
    steps: Folding
    needed: Mapping[str, Result]

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.steps.shape

    def results(self) -> Sequence[Result | None]:
        return [self.needed.get(name) for name in _DIFFERENTIATED]

    def _grad_softmax(self: "FoldedBackward[Tensor]", values: Tensor, is_dropped: Tensor, drop: Drop) -> Tensor:
        steps = self.steps
        returned = None if self.grad_weights is None else self.grad_weights.reshape(steps.shape)
        is_unused = self.grad is None
        grad = widened(values).new_zeros(steps.shape) if is_unused else widened(self.grad) @ widened(values).mT
        grad = drop(widened(grad, returned))
        if self.grad_signed is None:
            return grad
        grad_signed = widened(self.grad_signed[..., : steps.shape[-1]])
        return grad + torch.where(is_dropped, -grad_signed, grad_signed)

    def _unless_filled(self: "FoldedBackward[Tensor]", grad: Tensor, *, is_first: bool) -> Tensor:
        if self.mask is None or self.steps.fills_first != is_first:
            return grad
        return grad.reshape(self.steps.mask_frame).masked_fill(self.mask == self.steps.fills_if, 0)

    def formula(self: "FoldedBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        steps, needed = self.steps, self.needed
        signed = widened(self.signed[..., : steps.shape[-1]])
        softmax, drop = signed.abs(), drop._replace(keep=~(signed < 0))
        found = {} if self.grad is None else {"values": widened(drop(softmax).mT @ widened(self.grad))}
        if self.values is not None:
            grad = through_softmax(softmax, self._grad_softmax(self.values, signed < 0, drop))
            grad = self._unless_filled(grad, is_first=False)
            frames = {"bias": steps.bias_frame, "second_bias": steps.second_bias_frame}
            found |= {name: grad.reshape(frame) for name, frame in frames.items() if name in needed}
            if "input" in needed:
                found["input"] = self._unless_filled(grad, is_first=True).reshape(needed["input"].shape) * steps.scale
        return [
            found[name].sum_to_size(needed[name].shape) if name in needed and name in found else None
            for name in _DIFFERENTIATED
        ]

    def gradients(self, results: Results) -> dict[str, object]:
        return dict(zip(_DIFFERENTIATED, results, strict=True))


@dataclasses.dataclass
class FoldedCall(ForwardCall, Generic[T]):
    input: T  # the scores
    values: T
    bias: T | None
    second_bias: T | None
    mask: T | None
    filler: T | None  # in place of that of `steps`
    steps: Folding

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.steps.shape

    @property
    def output(self) -> Result:
        return Result(self.steps.dtype, (*self.steps.shape[:-1], self.values.shape[-1]))

    def needs_mask_again(self) -> bool:
        return False

    def results(self) -> Sequence[Result | None]:
        steps, keys = self.steps, cdiv(self.steps.shape[-1], MAX_WIDTH) * MAX_WIDTH  # Padded rows take wide loads.
        weights = Result(steps.weights_dtype, steps.weights_shape) if steps.weights_dtype else None
        signed = Result(steps.dtype, (*steps.shape[:-1], keys), is_returned=weights is not None)
        return self.output, weights, signed, *precise_results(self.output)

    def backward(self, results: Results, needed: Collection[str]) -> FoldedBackward:
        _, _, signed, precise_steps, precise_units = results
        is_for_logits = any(name != "values" for name in needed)
        return FoldedBackward(
            grad=None,  # type: ignore[type-var]
            grad_weights=None,
            grad_signed=None,
            signed=signed,
            values=self.values if is_for_logits else None,
            mask=self.mask if is_for_logits else None,
            precise_steps=precise_steps if is_for_logits else None,
            precise_units=precise_units if is_for_logits else None,
            steps=self.steps,
            needed={name: Result(getattr(self, name).dtype, getattr(self, name).shape) for name in needed},
        )
