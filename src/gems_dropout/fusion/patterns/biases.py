"""A pattern with the Linear that makes its input. Its kernel then also sums the gradient of that Linear's bias."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.functional import linear as stock_linear

from gems_dropout.fusion.matching.formulas import Name, Term, linear, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import saved_tensor_hooks


def _after_linear(run: Callable[..., object], *, adds_bias: bool) -> Callable[..., object]:
    refusals: dict[object, Declined] = {}  # the latest, by the input's shape

    def fused(features: Tensor, linear_weight: Tensor, input_bias: Tensor, **operands: Any) -> object:
        # A refusal wastes the matmul. A checkpoint must waste it in both passes, or they would save other tensors.
        if refusals and features.shape in refusals and not saved_tensor_hooks():
            return refusals[features.shape]
        input = stock_linear(features, linear_weight, None if adds_bias else input_bias.detach())
        result = run(input=input, input_bias=input_bias, **operands)
        if type(result) is Declined:
            refusals.clear()
            refusals[features.shape] = result
        return result

    fused.__name__ = f"linear_{run.__name__}"
    return fused


def with_and_without_linear(
    pattern: Pattern, formula: Callable[..., Term], *, adds_bias: bool = False
) -> list[Pattern]:
    """Unless the kernel `adds_bias` the Linear does, so that an activation sees stock's very bits."""

    def replacement(match: Match) -> Replacement | None:
        bias, input = example(match.input_bias), example(match.input)
        if bias is None or bias.shape != input.shape[-1:] or match.input in match.exposed:
            return None
        # Who adds it decides the rounding, which must be the same in both passes of a reentrant checkpoint.
        if not (adds_bias or (bias.requires_grad and input.requires_grad)):
            return None
        if not (found := pattern.replacement(match)):
            return None
        operands = {name: each for name, each in found.operands.items() if name != "input"}
        operands |= {"features": match.features, "linear_weight": match.linear_weight}
        return Replacement(_after_linear(found.run, adds_bias=adds_bias), operands)

    projected = Name("input")(linear(Name("features"), Name("linear_weight"), Name("input_bias")))
    return [pattern._replace(term=term_of(formula, input=projected), replacement=replacement), pattern]
