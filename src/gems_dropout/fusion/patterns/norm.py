"""`norm(dropout(input) + residual)`, or the same with stochastic depth. In a pre-norm block it also gives the sum."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic

import torch

from gems_dropout.fusion.patterns.drop_path import scaled
from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern, check_bias
from gems_dropout.fusion.patterns.residual import sum_strides
from gems_dropout.fusion.steps import (
    AddStep,
    DropoutStep,
    DropPathStep,
    DropStep,
    NormStep,
    ScaleStep,
    layer_norm,
    rms_norm,
)
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.dropout_add_norm import SCALED_ADD_NORM, NormCall
from gems_dropout.ops.fused.dropout_add_norm.planners import MAX_ROW
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type, autocast_type
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.stock.sample_masks import SampleDraw
from gems_dropout.tiling.strides import is_dense


@functools.lru_cache(maxsize=256)
def _stocks_dtype(
    device: torch.device, centred: bool, autocast: torch.dtype | None, *dtypes: torch.dtype | None
) -> torch.dtype | None:
    """For the dtypes of sum, weight and bias. Stock is asked, since its rules vary by device and release."""
    tensors: list = [each and torch.ones(1, dtype=each, device=device) for each in dtypes]
    total, weight, bias = tensors
    try:
        return (layer_norm(total, (1,), weight, bias) if centred else rms_norm(total, (1,), weight)).dtype
    except RuntimeError:
        return None


@dataclasses.dataclass
class _Normalised(Struct, Generic[T]):
    input: T
    input_bias: T | None
    scale: T | None
    recipe: str | None  # None for a dropout
    autocast: torch.dtype | None
    residual: T
    is_residual_first: bool
    inplace: bool
    centred: bool
    shape: object
    weight: T
    has_own_weight: bool  # Otherwise that is ones.
    bias: T | None
    eps: float | None
    keeps_sum: bool
    is_for_a_linear: bool  # which would cast the result under autocast

    def _check(self: "_Normalised[TensorSpec]", input: TensorSpec) -> None:
        row = input.shape[-1:]
        strides = sum_strides(input, AddStep(self.residual, self.is_residual_first, self.inplace))
        if self.shape != row or any(each and each.shape != row for each in (self.weight, self.bias, self.scale)):
            raise Declined("its norm or its scale is not over the last dimension alone")
        if not isinstance(self.eps, float | int) and (self.centred or self.eps is not None):
            raise Declined("its norm's eps is no number")
        if (self.keeps_sum or not self.centred) and not is_dense(input.shape, strides, range(len(strides))):
            raise Declined("its sum is not row-major")  # RMSNorm's result would follow it.

    def as_call(self: "_Normalised[TensorSpec]", device: torch.device) -> StandingIn:
        check_bias(self.input, self.input_bias)
        self._check(dropped := scaled(self.input, self.scale) if self.recipe else self.input)
        total_dtype, wide = sum_dtype(dropped, self.residual), arithmetic_type(self.input.dtype)
        dtypes = total_dtype, self.weight.dtype if self.has_own_weight else None, self.bias.dtype if self.bias else None
        dtype = _stocks_dtype(device, self.centred, self.autocast, *dtypes)
        if dtype is None or {arithmetic_type(each) for each in (dtype, *dtypes) if each} != {wide}:
            raise Declined("the dtypes of its sum and its norm do not go together")
        call = NormCall(
            input=self.input,
            residual=self.residual,
            weight=self.weight,
            bias=self.bias,
            input_bias=self.input_bias,
            eps=torch.finfo(wide).eps if self.eps is None else float(self.eps),
            centred=self.centred,
            total_dtype=total_dtype,
            keep_total=self.keeps_sum,
            output_dtype=self.autocast if self.is_for_a_linear and self.autocast else dtype,
            input_scale=self.scale,
        )
        return StandingIn(call, dropped, functools.partial(SampleDraw, self.recipe) if self.recipe else None)


_fused = on_stocks_mask("dropout, residual, norm", SCALED_ADD_NORM, _Normalised)


def _run(
    input: torch.Tensor, around: Around, drop: DropStep, add: AddStep, norm: NormStep, keeps_sum: bool = False
) -> Outcome:
    """With `keeps_sum` it gives a pair: the norm's result and the sum."""
    return _fused(
        drop.p,
        input=input,
        input_bias=around.bias,
        scale=around.scale,
        recipe=drop.recipe,
        autocast=autocast_type(input),
        residual=add.residual,
        is_residual_first=add.is_residual_first,
        inplace=add.inplace,
        centred=norm.centred,
        shape=norm.shape if type(norm.shape) is tuple or not isinstance(norm.shape, Sequence) else tuple(norm.shape),
        weight=input.new_ones(input.shape[-1:]) if norm.weight is None else norm.weight,
        has_own_weight=norm.weight is not None,
        bias=norm.bias,
        eps=norm.eps,
        keeps_sum=keeps_sum,
        is_for_a_linear=around.owns_output,
    )


def _fits(drop: DropStep, add: AddStep, norm: NormStep) -> bool:
    match norm.shape:
        case [int(width)]:
            return width <= MAX_ROW
    return not isinstance(norm.shape, tuple | list)


NORM = Pattern("dropout, residual, norm", (DropoutStep, AddStep, NormStep), _run, _fits, adds_bias=True)
DROP_PATH_NORM = Pattern("drop path, residual, norm", (DropPathStep, AddStep, NormStep), _run, _fits, lead=ScaleStep)


def giving_the_sum(pattern: Pattern) -> Pattern:
    return pattern._replace(run=functools.partial(_run, keeps_sum=True))
