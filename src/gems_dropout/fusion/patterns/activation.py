"""`dropout(activation(input))`."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern
from gems_dropout.fusion.steps import ActivationStep, DropoutStep
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.fused_dropout import FUSED_DROPOUT, FusedDropoutCall
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import product_strides


@dataclasses.dataclass
class _Activated(Struct, Generic[T]):
    input: T
    bias: T | None
    activation: str
    owns_output: bool

    def as_call(self: "_Activated[TensorSpec]", device: torch.device) -> StandingIn:
        input = self.input
        strides = product_strides(input.shape, input.strides, input.shape, input.strides)
        saves_output = self.activation == "relu" and self.owns_output
        call = FusedDropoutCall(
            input, self.bias, None, self.activation, strides, input_has_bias=True, saves_output=saves_output
        )
        return StandingIn(call, dropped=input._replace(strides=strides, misalignment=0))


_fused = on_stocks_mask("activation, dropout", FUSED_DROPOUT, _Activated)


def _run(input: torch.Tensor, around: Around, activation: ActivationStep, dropout: DropoutStep) -> Outcome:
    if activation.inplace and not around.owns_input:
        return Declined("its activation changes a tensor in place that other code may see")
    return _fused(dropout.p, *_Activated(input, around.bias, activation.name, around.owns_output).flat())


ACTIVATION = Pattern("activation, dropout", (ActivationStep, DropoutStep), _run, saves_input=True)
