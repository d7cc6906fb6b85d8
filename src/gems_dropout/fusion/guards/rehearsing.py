"""Offers a region to the attention kernel, if its rehearsal ends in a product with dropped weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gems_dropout.fusion.guards.journals import alike_in_both_passes
from gems_dropout.fusion.guards.stage import BoundMethod, Stage, Stopped, traced
from gems_dropout.fusion.patterns import attention
from gems_dropout.fusion.records import NOT_DROPPING, Record
from gems_dropout.fusion.traced import Phase, Product, Traced
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.private.torch_private import has_function_mode, is_plain_thread, saved_tensor_hooks

UNFOLDABLE = Declined("the kernel lacks a step between its softmax and its product, or a value that is read after them")
# The region's own code raises these again, in their turn.
_FAILURES = (Unsure, ArithmeticError, AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError)


class Rehearsal(NamedTuple):
    """A region's code, in which each operation goes through a `Stage`."""

    function: Callable[..., dict[str, Any]]  # function(stage, scores, *other inputs) gives its variables.
    inputs: tuple[str, ...]  # The first holds the scores.
    outputs: tuple[str, ...]  # the variables that it may assign, and that are needed afterwards
    released: tuple[str, ...]  # those whose values it may let go of, and that nothing reads again
    result: str


def _holds_a_stand_in(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_holds_a_stand_in, value))
    return type(value) in (Traced, BoundMethod, Product)


def _returned_weights(product: Product, needed: Sequence[object]) -> Traced | None:
    """The kernel can write one tensor of weights. Any other stand-in that is needed must be that one, detached."""
    stand_ins: list[Any] = [*filter(_holds_a_stand_in, needed)]
    returned = None
    for each in stand_ins:
        if type(each) is not Traced or each.softmax_call is not product.weights.softmax_call:
            raise Unsure
        if returned is None or returned.is_detached:
            returned = each
        if each.memory is not stand_ins[0].memory or not (each is returned or each.is_detached):
            raise Unsure
    return returned


def _real(value: object, weights: Any) -> object:
    if type(value) is not Traced:
        return value
    return weights.detach().view(value.shape) if value.is_detached else weights


class RegionAttempt:
    """For one start of a region. If it declines, nothing has been drawn or written."""

    def __init__(self, rehearsal: Rehearsal, record: Record, *, is_last: bool) -> None:
        self._rehearsal, self._record, self._is_last = rehearsal, record, is_last

    def run(self, *inputs: object) -> dict[str, object] | Declined:
        """The region's result, and the variables that it has assigned."""
        if saved_tensor_hooks():
            outcome = alike_in_both_passes(self._record, functools.partial(self._attempt, inputs))
        else:
            outcome = self._attempt(inputs, is_recomputing=False)
        if type(outcome) is not dict:
            return self.decline(outcome)
        self._record.reach(attention.NAME).note(None)
        return outcome

    def decline(self, declined: Declined = UNFOLDABLE) -> Declined:
        if self._is_last or declined is not UNFOLDABLE:  # Otherwise the next start is tried.
            self._record.reach(attention.NAME).note(declined)
        return declined

    def _attempt(self, inputs: tuple, is_recomputing: bool) -> dict[str, object] | Declined:
        if not is_recomputing and (has_function_mode() or not is_plain_thread()):
            return NOT_PLAIN
        rehearsal, stage = self._rehearsal, Stage(passes_over_hooks=is_recomputing)
        try:
            variables = rehearsal.function(stage, traced(inputs[0]), *inputs[1:])
            product, needed = (
                variables[rehearsal.result],
                {each: variables[each] for each in rehearsal.outputs if each in variables},
            )
            if type(product) is not Product or (stage.p and product.weights.phase is not Phase.DROPPED):
                return UNFOLDABLE
            if stage.p is None:
                return NOT_DROPPING
            returned = _returned_weights(product, [*needed.values(), *[value for _, _, value in stage.stores]])
        except Stopped as stopped:
            return stopped.declined
        except _FAILURES:
            return UNFOLDABLE
        outcome = attention.attend(product, stage.p, returned)
        if isinstance(outcome, Declined):
            return outcome
        output, weights = outcome
        for owner, name, value in stage.stores:
            setattr(owner, name, _real(value, weights))
        return {name: _real(value, weights) for name, value in needed.items()} | {rehearsal.result: output}
