"""`linear(dropout(input))`, for a narrow output, or for the first of two Linears in a row."""

import dataclasses
from typing import Generic

import torch

from gems_dropout.fusion.matching.formulas import Name, Term, cast, dropout, linear, optional, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example
from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.ops.fused.dropout_linear import DROPOUT_LINEAR, LinearCall
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type, uses_tf32
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.runtime.targets import target
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import preserved_strides

NAME = "dropout, linear"
MAX_NARROW_OUTPUTS = 128  # A wider Linear gains no more by this than by `enable()`.


def formula(input: Name, p: Name, dropped: Name, weight: Name, bias: Name) -> Term:
    return linear(dropped(dropout(optional(cast, input), p)), weight, bias)


@dataclasses.dataclass
class Projected(Struct, Generic[T]):
    input: T
    kept: T  # the input or its copy
    weight: T
    bias: T | None
    dropped_dtype: torch.dtype
    autocast: torch.dtype | None
    tf32: bool

    def checked(self: "Projected[TensorSpec]") -> tuple[torch.dtype, TensorSpec]:
        """The product's dtype, and the tensor that stock would have dropped."""
        input, weight, bias, dtype = self.input, self.weight, self.bias, self.dropped_dtype
        if not weight or weight.shape[1:] != input.shape[-1:] or (bias and bias.shape != weight.shape[:1]):
            raise Declined("the shapes of its input and its Linear do not go together")
        dtypes = {dtype, weight.dtype, (bias or weight).dtype}
        is_mixed = len({arithmetic_type(each) for each in (input.dtype, *dtypes)}) > 1
        if is_mixed or (len(dtypes) > 1 and not self.autocast):
            raise Declined("the dtypes of its input and its Linear do not go together")
        cast = TensorSpec(input.slot, dtype, input.shape, preserved_strides(input.shape, input.strides))
        return self.autocast or dtype, input if dtype == input.dtype else cast

    def as_call(self: "Projected[TensorSpec]", device: torch.device) -> StandingIn:
        if not target.chip(device).has_tensor_cores:
            raise Declined("on a GPU below sm_80, stock is quicker")
        dtype, dropped = self.checked()
        return StandingIn(LinearCall(self.kept, self.weight, self.bias, dtype, self.tf32), dropped)


_fused = on_stocks_mask(NAME, DROPOUT_LINEAR, Projected)


def projected(match: Match) -> dict[str, object]:
    """The fields of `Projected` that say how it computes."""
    dtype = example(match.dropped).dtype
    autocast = None if dtype == torch.float64 else match.autocast
    return {"dropped_dtype": dtype, "autocast": autocast, "tf32": uses_tf32(autocast or dtype)}


def _replacement(match: Match) -> Replacement | None:
    weight, dtype = example(match.weight), example(match.root).dtype
    if weight.dim() != 2 or not (0 < len(weight) <= MAX_NARROW_OUTPUTS or match.goes_only_into_a_linear(match.root)):
        return None
    is_weight_saved_by_stock = weight.dtype == dtype and example(match.input).requires_grad
    operands = {
        "p": match.p,
        "input": match.input,
        "kept": match.kept(match.input, unless=not weight.requires_grad),
        "weight": match.kept(match.weight, unless=is_weight_saved_by_stock),
        "bias": match.bias,
    }
    return Replacement(_fused, operands | projected(match))


PATTERNS = [Pattern(NAME, term_of(formula), _replacement)]
