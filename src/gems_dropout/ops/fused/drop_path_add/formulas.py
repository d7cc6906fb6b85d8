"""The op's two calls, and what the backward computes in plain operations.

Where the input holds only some samples, `slots` has each sample's place in it, and `samples` each place's sample. In
both, -1 means none.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Generic

import torch
from torch import Tensor

from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.description import BackwardCall, Drop, ForwardCall, Result, Results
from gems_dropout.runtime.floats import widened
from gems_dropout.runtime.plan import Ints


@dataclasses.dataclass
class DropPathBackward(BackwardCall, Generic[T]):
    grad: T
    input: T | None  # None unless the scale needs a gradient
    channel_scale: T | None
    samples: T | None
    input_dtype: torch.dtype
    strides: Ints  # of the output, and so of the input's gradient
    is_for_residual_alone: bool

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.grad.shape

    def results(self) -> tuple[Result | None, Result | None]:
        count, *rest = self.grad.shape
        shape, scale = (count if self.samples is None else self.samples.shape[0], *rest), self.channel_scale
        return (
            None if self.is_for_residual_alone else Result(self.input_dtype, shape, self.strides),
            None if self.input is None or scale is None else Result(scale.dtype, scale.shape, is_sum=True),
        )

    def formula(self: "DropPathBackward[Tensor]", drop: Drop) -> Results[Tensor]:
        grad, scale = drop(widened(self.grad)), self.channel_scale
        if self.samples is not None:
            grad = torch.cat([grad, torch.zeros_like(grad[:1])])[self.samples]
        if scale is None:
            return grad, None
        return grad * scale, None if self.input is None else (grad * self.input).sum_to_size(scale.shape)

    def gradients(self, results: Results) -> dict[str, object]:
        grad_input, grad_scale = results
        return {"input": grad_input, "channel_scale": grad_scale, "residual": self.grad}


@dataclasses.dataclass
class DropPathCall(ForwardCall, Generic[T]):
    input: T
    channel_scale: T | None  # It broadcasts, and varies along the output's innermost dimension alone.
    residual: T
    dtype: torch.dtype
    strides: Ints
    slots: T | None = None
    samples: T | None = None

    @property
    def mask_shape(self) -> Sequence[int]:
        return self.residual.shape

    def results(self) -> tuple[Result]:
        return (Result(self.dtype, self.residual.shape, self.strides),)

    def backward(self, results: Results, needed: Collection[str]) -> DropPathBackward:
        return DropPathBackward(
            grad=None,  # type: ignore[type-var]
            input=self.input if "channel_scale" in needed else None,
            channel_scale=self.channel_scale,
            samples=self.samples,
            input_dtype=self.input.dtype,
            strides=self.strides,
            is_for_residual_alone=set(needed) == {"residual"},
        )
