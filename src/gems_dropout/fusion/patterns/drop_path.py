"""`drop_path(input * scale) + residual`, with or without the scale."""

import dataclasses
import functools
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern
from gems_dropout.fusion.patterns.residual import sum_strides
from gems_dropout.fusion.steps import AddStep, DropPathStep, ScaleStep
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.drop_path_add import DROP_PATH_ADD, DropPathCall
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.stock.sample_masks import SampleDraw
from gems_dropout.tiling.strides import product_strides


def scaled(input: TensorSpec, scale: TensorSpec | None) -> TensorSpec:
    """The tensor that the library would have dropped."""
    dtype = input.dtype
    if scale is not None:
        if not isinstance(scale, TensorSpec) or not 0 < len(scale.shape) <= len(input.shape):
            raise Declined("its scale is no tensor with a value for each channel")
        dtype = torch.promote_types(dtype, scale.dtype)
    if arithmetic_type(dtype) != arithmetic_type(input.dtype):
        raise Declined(f"its scale is {dtype}, and its input {input.dtype}")
    return input._replace(dtype=dtype, strides=product_strides(input.shape, input.strides, input.shape, input.strides))


@dataclasses.dataclass
class _Joined(Struct, Generic[T]):
    input: T
    scale: T | None
    recipe: str
    residual: T
    is_residual_first: bool
    inplace: bool
    slots: T | None
    samples: T | None

    def as_call(self: "_Joined[TensorSpec]", device: torch.device) -> StandingIn:
        dropped = scaled(self.input, self.scale)
        if self.slots:
            dropped = dropped._replace(shape=(*self.slots.shape, *dropped.shape[1:]))
        strides = sum_strides(dropped, AddStep(self.residual, self.is_residual_first, self.inplace))
        dtype = sum_dtype(dropped, self.residual)
        call = DropPathCall(self.input, self.scale, self.residual, dtype, strides, self.slots, self.samples)
        return StandingIn(call, dropped, functools.partial(SampleDraw, self.recipe, is_applied=bool(self.slots)))


_fused = on_stocks_mask("drop path, residual", DROP_PATH_ADD, _Joined, masks=("slots", "samples"))


def joined(
    input: torch.Tensor,
    scale: object,
    drop: DropPathStep,
    add: AddStep,
    *,
    slots: torch.Tensor | None = None,
    samples: torch.Tensor | None = None,
) -> Outcome:
    """Given `slots` and `samples`, the input holds the samples that are kept, and nothing is drawn."""
    return _fused(
        drop.p,
        input=input,
        scale=scale,
        recipe=drop.recipe,
        residual=add.residual,
        is_residual_first=add.is_residual_first,
        inplace=add.inplace,
        slots=slots,
        samples=samples,
    )


def _run(input: torch.Tensor, around: Around, drop: DropPathStep, add: AddStep) -> Outcome:
    return joined(input, around.scale, drop, add)


DROP_PATH = Pattern("drop path, residual", (DropPathStep, AddStep), _run, lead=ScaleStep)
