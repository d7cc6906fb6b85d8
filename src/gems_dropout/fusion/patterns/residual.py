"""`dropout(input) + residual`."""

import dataclasses
from typing import Generic

import torch
from torch.fx import Node

from gems_dropout.fusion.matching.effects import effects_of
from gems_dropout.fusion.matching.formulas import Name, Term, dropout, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example, is_tensor, operation_of
from gems_dropout.fusion.patterns.biases import with_and_without_linear
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.fused_dropout import FUSED_DROPOUT, FusedDropoutCall
from gems_dropout.ops.fused.operands import sum_dtype
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Ints, TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import preserved_strides, product_strides

NAME = "dropout, residual"


def formula(input: Term, p: Name, residual: Name) -> Term:
    return dropout(input, p) + residual


@dataclasses.dataclass
class Added(Struct, Generic[T]):
    """What each pattern with a residual add has."""

    input: T
    residual: T
    is_residual_first: bool  # The first operand decides the sum's strides.
    inplace: bool

    def sum_strides(self: "Added[TensorSpec]", input: TensorSpec) -> Ints:
        """Those of stock's sum, given the tensor that is dropped."""
        residual, dropped = self.residual, preserved_strides(input.shape, input.strides)
        if self.inplace:
            return dropped
        first, second = (residual.strides, dropped) if self.is_residual_first else (dropped, residual.strides)
        return product_strides(input.shape, first, input.shape, second)


def added(match: Match, total: Node) -> dict[str, object]:
    """The fields of `Added`, for a residual that the kernels take."""
    first, second = operation_of(total).arguments
    is_first, inplace = first is match.residual, bool(effects_of(total).writes)
    dropped, residual = example(second if is_first else first), example(match.residual)
    if not is_tensor(residual) or residual.shape != dropped.shape:
        raise Declined("its residual does not have the shape of the dropout's input")
    if sum_dtype(dropped, residual) != example(total).dtype or residual.dtype == torch.float64 != dropped.dtype:
        raise Declined(f"its residual is {residual.dtype}, and the dropout's input {dropped.dtype}")
    if is_first and inplace:
        raise Declined("it adds to its residual in place")
    return {"input": match.input, "residual": match.residual, "is_residual_first": is_first, "inplace": inplace}


@dataclasses.dataclass
class _Dropped(Added[T]):
    input_bias: T | None

    def as_call(self: "_Dropped[TensorSpec]", device: torch.device) -> StandingIn:
        strides = self.sum_strides(self.input)
        call = FusedDropoutCall(self.input, self.input_bias, self.residual, "", strides, input_has_bias=True)
        return StandingIn(call, dropped=self.input)


_fused = on_stocks_mask(NAME, FUSED_DROPOUT, _Dropped)


def _replacement(match: Match) -> Replacement:
    return Replacement(_fused, {"p": match.p, **added(match, match.root), "input_bias": match.input_bias})


PATTERNS = with_and_without_linear(Pattern(NAME, term_of(formula), _replacement), formula)
