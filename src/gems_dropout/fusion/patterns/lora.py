"""`base(input) + up(down(dropout(input))) * scaling`."""

import dataclasses
from typing import Any

import torch

from gems_dropout.fusion.matching.formulas import NONE, Name, Term, cast, clone, dropout, linear, optional, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example, is_number, is_tensor
from gems_dropout.fusion.patterns.linear import NAME, Projected, projected
from gems_dropout.ops.common.structs import T
from gems_dropout.ops.fused.lora_linear import LORA_LINEAR, LoraCall
from gems_dropout.ops.fused.lora_linear.formulas import stored_type
from gems_dropout.runtime import floats
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.stock.fused_calls import StandingIn, on_stocks_mask
from gems_dropout.tiling.strides import is_dense


def formula(base: Term, dropped: Term, down: Name, up: Name, scaling: Name) -> Term:
    """peft clones the result of a 4-bit base."""
    update = linear(linear(Name("dropped")(dropped), down, NONE), up, NONE) * scaling
    return optional(cast, optional(clone, base) + optional(cast, update))


def _plain_base(input: Name, weight: Name, bias: Name) -> Term:
    """It is part of the fused call. Of any other base the result goes in."""
    return linear(input, weight, bias)


def _dropped(input: Name, p: Name) -> Term:
    return dropout(optional(cast, input), p)


def _undropped(input: Name) -> Term:
    return optional(cast, input)


@dataclasses.dataclass
class Adapted(Projected[T]):
    up: T
    base_weight: T | None
    base_bias: T | None
    base_result: T | None
    scaling: float

    def as_call(self: "Adapted[TensorSpec]", device: torch.device) -> StandingIn:
        dtype, dropped = self.checked()
        input, up, outputs = self.input, self.up, self.up.shape[:1]
        shapes = [
            (up, (*outputs, self.weight.shape[0])),
            (self.base_weight, (*outputs, input.shape[-1])),
            (self.base_bias, outputs),
            (self.base_result, (*input.shape[:-1], *outputs)),
        ]
        if not up.numel or any(each and each.shape != shape for each, shape in shapes):
            raise Declined("the shapes of its Linears do not go together")
        if self.base_result and not is_dense(self.base_result.shape, self.base_result.strides, range(len(input.shape))):
            raise Declined("its base's result is not row-major")  # The sum would follow it.
        others = [each for each in (up, self.base_weight, self.base_bias, self.base_result) if each]
        is_mixed = any(arithmetic_type(each.dtype) != arithmetic_type(dtype) for each in others)
        if is_mixed or not (self.autocast or up.dtype == dtype):
            raise Declined("the dtypes of its Linears do not go together")
        call = LoraCall(
            input=self.kept,
            down=self.weight,
            up=up,
            weight=self.base_weight,
            bias=self.base_bias,
            addend=self.base_result,
            scaling=float(self.scaling),
            dtype=dtype,
            tf32=self.tf32,
        )
        return StandingIn(call, dropped)


_fused = on_stocks_mask("LoRA", LORA_LINEAR, Adapted)


def _fits_base(match: Match, stored: torch.dtype) -> bool:
    root = example(match.root)
    if match.weight:  # It must multiply the input in the dtype in which the adapter saves that.
        return root.dtype == stored and bool(match.autocast or example(match.weight).dtype == stored)
    return is_tensor(match.base) and example(match.base).shape == root.shape


def _replacement(match: Match) -> Replacement | None:
    input, down, up, weight = map(example, (match.input, match.down, match.up, match.weight))
    fields: dict[str, Any] = projected(match)
    dtype = fields["autocast"] or fields["dropped_dtype"]
    stored, result_dtype = stored_type(input.dtype, dtype), example(match.root).dtype
    if not (is_number(match.scaling) and down.dim() == up.dim() == 2 and _fits_base(match, stored)):
        return None
    saves_input = stored == input.dtype and (down.requires_grad or (weight is not None and weight.requires_grad))
    # A compiler makes that cast within the input's producer, once for all its users.
    cast_input = match.call(floats.cast, match.input, stored) if match.is_compiled else None
    # The op saves its cast of a factor where it makes one, and stock saves a factor for its input's gradient.
    operands = {
        "p": match.p or 0.0,
        "input": match.input,
        "kept": cast_input or match.kept(match.input, unless=not saves_input),
        "weight": match.kept(match.down, unless=down.dtype != dtype or input.requires_grad),
        "bias": None,
        "up": match.kept(match.up, unless=up.dtype != dtype or input.requires_grad or down.requires_grad),
        "base_weight": match.weight,
        "base_bias": match.bias,
        "base_result": match.base and match.call(floats.cast, match.base, result_dtype),
        "scaling": match.scaling,
    }
    return Replacement(_fused, operands | fields)


def _patterns(dropped: Term) -> list[Pattern]:
    bases = term_of(_plain_base), Name("base")
    return [Pattern(NAME, term_of(formula, base=base, dropped=dropped), _replacement) for base in bases]


PATTERNS, PATTERNS_AT_ZERO = _patterns(term_of(_dropped)), _patterns(term_of(_undropped))
