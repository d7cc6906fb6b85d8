"""`dropout(input) + residual`."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern, check_bias
from gems_dropout.fusion.steps import AddStep, DropoutStep
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.fused_dropout import FUSED_DROPOUT, FusedDropoutCall
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import preserved_strides, product_strides


def sum_strides(input: TensorSpec, add: AddStep) -> Ints:
    """Those of stock's sum, for a residual that the kernels take."""
    residual, dropped = add.residual, preserved_strides(input.shape, input.strides)
    if not isinstance(residual, TensorSpec) or residual.shape != input.shape:
        raise Declined("its residual does not have the shape of the dropout's input")
    if sum_dtype(input, residual) != input.dtype and (add.inplace or residual.dtype == torch.float64):
        raise Declined(f"its residual is {residual.dtype}, and the dropout's input {input.dtype}")
    if add.inplace:
        return dropped
    first, second = (residual.strides, dropped) if add.is_residual_first else (dropped, residual.strides)
    return product_strides(input.shape, first, input.shape, second)


@dataclasses.dataclass
class _Added(Struct, Generic[T]):
    input: T
    bias: T | None
    residual: T
    is_residual_first: bool
    inplace: bool

    def as_call(self: "_Added[TensorSpec]", device: torch.device) -> StandingIn:
        check_bias(self.input, self.bias)
        strides = sum_strides(self.input, AddStep(self.residual, self.is_residual_first, self.inplace))
        call = FusedDropoutCall(self.input, self.bias, self.residual, "", strides, input_has_bias=True)
        return StandingIn(call, dropped=self.input)


_fused = on_stocks_mask("dropout, residual", FUSED_DROPOUT, _Added)


def _run(input: torch.Tensor, around: Around, dropout: DropoutStep, add: AddStep) -> Outcome:
    return _fused(
        dropout.p,
        input=input,
        bias=around.bias,
        residual=add.residual,
        is_residual_first=add.is_residual_first,
        inplace=add.inplace,
    )


RESIDUAL = Pattern("dropout, residual", (DropoutStep, AddStep), _run)
