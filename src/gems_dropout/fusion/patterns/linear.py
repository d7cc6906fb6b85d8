"""`linear(dropout(input))`, for a narrow output."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Bias, Outcome, Pattern
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import DropoutStep, LinearStep
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.dropout_linear import DROPOUT_LINEAR, LinearCall
from gems_dropout.ops.fused.dropout_linear.planners import takes_rank
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type, autocast_type, uses_tf32
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import preserved_strides


@dataclasses.dataclass
class _Projected(Struct, Generic[T]):
    input: T
    kept: T  # the input or its copy
    weight: T
    bias: T | None
    alias: T | None
    dropped_dtype: torch.dtype
    autocast: torch.dtype | None
    tf32: bool

    def as_call(self: "_Projected[TensorSpec]", device: torch.device) -> StandingIn:
        input, weight, bias, dtype = self.input, self.weight, self.bias, self.dropped_dtype
        if not weight or weight.shape[1:] != input.shape[-1:] or (bias and bias.shape != weight.shape[:1]):
            raise Declined("the shapes of its input and its Linear do not go together")
        dtypes = {dtype, weight.dtype, (bias or weight).dtype}
        if len({arithmetic_type(each) for each in (input.dtype, *dtypes)}) > 1 or (
            len(dtypes) > 1 and not self.autocast
        ):
            raise Declined("the dtypes of its input and its Linear do not go together")
        cast = TensorSpec(input.slot, dtype, input.shape, preserved_strides(input.shape, input.strides))
        call = LinearCall(self.kept, weight, bias, self.autocast or dtype, self.tf32, self.alias)
        return StandingIn(call, dropped=input if dtype == input.dtype else cast)


_fused = on_stocks_mask("dropout, linear", DROPOUT_LINEAR, _Projected)


def _has_low_rank(weight: torch.Tensor) -> bool:
    return weight.dim() == 2 and takes_rank(weight.shape[0])


def drop_into(
    linear: LinearStep,
    input: torch.Tensor,
    p: float,
    watch: Watch,
    *,
    dtype: torch.dtype,
    alias: torch.Tensor | None = None,
) -> Outcome:
    """`linear(dropout(input.to(dtype)))`, with an `alias` as `LinearCall` takes it."""
    weight, autocast = linear.weight, autocast_type(input)

    def run(kept: torch.Tensor) -> Outcome:
        return _fused(
            p,
            input=input,
            kept=kept,
            weight=weight,
            bias=linear.bias,
            alias=alias,
            dropped_dtype=dtype,
            autocast=autocast,
            tf32=uses_tf32(autocast or dtype),
        )

    is_saved = weight.requires_grad and _has_low_rank(weight)
    return watch.saving(input, run) if is_saved else run(input)


def _run(input: torch.Tensor, around: Around, dropout: DropoutStep, linear: LinearStep) -> Outcome:
    return drop_into(linear, input, dropout.p, around.watch, dtype=input.dtype)


def _is_narrow(dropout: DropoutStep, linear: LinearStep) -> bool:
    weight = linear.weight
    return isinstance(weight, torch.Tensor) and not torch.nn.parameter.is_lazy(weight) and _has_low_rank(weight)


LINEAR = Pattern("dropout, linear", (DropoutStep, LinearStep), _run, _is_narrow, Bias.IGNORED)
