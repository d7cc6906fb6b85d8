"""`dropout(activation(input))`."""

import dataclasses
import functools
from typing import Generic

import torch

from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern, check_bias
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
    kept: T  # the input or its copy
    bias: T | None
    activation: str
    owns_output: bool

    def as_call(self: "_Activated[TensorSpec]", device: torch.device) -> StandingIn:
        check_bias(input := self.input, self.bias)
        strides = product_strides(input.shape, input.strides, input.shape, input.strides)
        saves_output = self.activation == "relu" and self.owns_output
        call = FusedDropoutCall(
            self.kept, self.bias, None, self.activation, strides, input_has_bias=True, saves_output=saves_output
        )
        return StandingIn(call, dropped=input._replace(strides=strides, misalignment=0))


_fused = on_stocks_mask("activation, dropout", FUSED_DROPOUT, _Activated)


def _run(
    input: torch.Tensor,
    around: Around,
    activation: ActivationStep,
    dropout: DropoutStep,
    kept: torch.Tensor | None = None,
) -> Outcome:
    if not around.owns_input:
        if activation.inplace:
            return Declined("its activation changes a tensor in place that other code may see")
        # Stock saves the input of every activation but ReLU.
        if activation.name == "relu" and kept is None and not around.owns_output and input.requires_grad:
            return around.watch.saving(input, functools.partial(_run, input, around, activation, dropout))
    return _fused(
        dropout.p,
        input=input,
        kept=input if kept is None else kept,
        bias=around.bias,
        activation=activation.name,
        owns_output=around.owns_output,
    )


def _is_relu(activation: ActivationStep, dropout: DropoutStep) -> bool:
    return activation.name == "relu"


ACTIVATION = Pattern(
    "activation, dropout",
    (ActivationStep, DropoutStep),
    _run,
    gains_by_owning_input=lambda activation, dropout: bool(activation.inplace) or _is_relu(activation, dropout),
    gains_by_owning_output=_is_relu,
)
