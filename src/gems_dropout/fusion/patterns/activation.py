"""`dropout(activation(input))`."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.matching.effects import effects_of
from gems_dropout.fusion.matching.formulas import Name, Term, activation, dropout, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example
from gems_dropout.fusion.patterns.biases import with_and_without_linear
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.fused_dropout import FUSED_DROPOUT, FusedDropoutCall
from gems_dropout.runtime.floats import copy_as
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import product_strides

NAME = "activation, dropout"


def formula(input: Term, function: Name, activated: Name, p: Name) -> Term:
    return dropout(activated(activation(input, function)), p)


@dataclasses.dataclass
class _Activated(Struct, Generic[T]):
    input: T
    input_bias: T | None
    activation: str
    inplace: bool
    saves_output: bool

    def as_call(self: "_Activated[TensorSpec]", device: torch.device) -> StandingIn:
        input = self.input
        strides = product_strides(input.shape, input.strides, input.shape, input.strides)
        call = FusedDropoutCall(
            input, self.input_bias, None, self.activation, strides, input_has_bias=True, saves_output=self.saves_output
        )
        return StandingIn(call, dropped=input if self.inplace else input._replace(strides=strides, misalignment=0))


_fused = on_stocks_mask(NAME, FUSED_DROPOUT, _Activated)


def _replacement(match: Match) -> Replacement:
    """Stock saves the input of each activation but ReLU, whose output tells both the slope and the mask."""
    is_relu, bias = match.function == "relu", match.input_bias
    saves_output = is_relu and match.is_private(match.root)
    if bias and not saves_output:  # It is saved for a second derivative, and stock saves no bias.
        bias = match.call(copy_as, bias, example(match.input).dtype)
    operands = {
        "p": match.p,
        "input": match.kept(match.input, unless=saves_output or not is_relu),
        "input_bias": bias,
        "activation": match.function,
        "inplace": bool(effects_of(match.activated).writes),
        "saves_output": saves_output,
    }
    return Replacement(_fused, operands)


PATTERNS = with_and_without_linear(Pattern(NAME, term_of(formula), _replacement), formula)
