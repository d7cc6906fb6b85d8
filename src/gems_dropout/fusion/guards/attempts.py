"""Offers a window to a pattern's kernel, once the guards have passed its steps and its input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gems_dropout.fusion.guards.inert import Deferred
from gems_dropout.fusion.guards.journals import as_in_forward
from gems_dropout.fusion.guards.objections import is_bare_linear, objection_to
from gems_dropout.fusion.patterns import PRE_NORM
from gems_dropout.fusion.patterns.pattern import Around, Outcome, Pattern
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import AddStep, IdentityStep, LinearStep, ScaleStep, linear
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.private.torch_private import (
    PLAIN_CLASSES,
    has_function_mode,
    is_plain_thread,
    saved_tensor_hooks,
)
from gems_dropout.runtime.targets import target

UNSURE = Declined("reading one of its operands could run other code, as a property or a parametrisation does")
_WOULD_WASTE = Declined("its kernel has refused what its Linear makes of such an input")


def _is_kept_by_a_linear(takers: Sequence) -> bool:
    *before, last = takers
    return all(type(each) is IdentityStep for each in before) and is_bare_linear(last)


def factor_of(step: ScaleStep) -> Tensor:
    factor: Any = step.factor.result() if type(step.factor) is Deferred else step.factor
    if type(factor) not in PLAIN_CLASSES:
        raise Unsure
    return factor


class Attempt:
    """For one window. If it declines, nothing has been drawn or written, and the window runs as it is."""

    def __init__(self, pattern: Pattern, record: Record, *, has_lead: bool, place: str, is_last: bool = True) -> None:
        """With `has_lead`, the first step is the one ahead of the pattern, which is tried again without it."""
        self._pattern, self._record, self._is_last = pattern, record, is_last and not has_lead
        self._place = place
        self._lead = pattern.lead if has_lead else None
        self._kinds = (self._lead, *pattern.kinds) if self._lead else pattern.kinds
        self._sum_at = self._kinds.index(AddStep) if AddStep in self._kinds else 0
        self._around = Around(Watch(record), owns_input=self._lead is LinearStep)
        self._around_owning_output = dataclasses.replace(self._around, owns_output=True)
        self._refused: tuple | None = None

    def run(self, input: Any, steps: Sequence, takers: Sequence = ()) -> Outcome:
        """`takers` are the steps that will get the result one after the other, and are the only code to see it."""
        outcome: Any = objection_to(steps, self._kinds)
        if outcome is None:
            if type(input) not in PLAIN_CLASSES or input.is_nested or has_function_mode():
                outcome = NOT_PLAIN
            elif self._refused and self._refused == (input.shape, input.dtype):
                outcome = _WOULD_WASTE
            else:
                outcome = self._around_owning_output if takers and _is_kept_by_a_linear(takers) else self._around
        if saved_tensor_hooks():
            outcome = self._run_under_hooks(outcome, input, steps)
        elif type(outcome) is Around:
            outcome = self._run(outcome, input, steps)
        if isinstance(outcome, Declined):
            return self.decline(outcome)
        self._record.kernels_run += 1
        return outcome

    def decline(self, declined: Declined = UNSURE) -> Declined:
        if self._is_last:
            self._record.note(declined, self._place)
        return declined

    def _run_under_hooks(self, verdict: Around | Declined, input: Any, steps: Sequence) -> Outcome:
        def run(around: Around, steps: Sequence) -> Outcome:
            objection = objection_to(steps, self._kinds) if type(input) in PLAIN_CLASSES else NOT_PLAIN
            return objection or self._run(around, input, steps)

        is_in_a_mode = type(verdict) is Around and not is_plain_thread()
        return as_in_forward(self._record, NOT_PLAIN if is_in_a_mode else verdict, steps, run)

    def _run(self, around: Around, input: Tensor, steps: Sequence) -> Outcome:
        is_deferred = self._sum_at and type(steps[self._sum_at].residual) is Deferred
        # A kernel's call checks these itself, but other work has to be spared in time.
        if (is_deferred or self._lead) and not (target.serves(input) and is_plain_thread()):
            return NOT_PLAIN
        try:
            if is_deferred:
                steps[self._sum_at].residual = steps[self._sum_at].residual.result()
            if self._lead is ScaleStep:
                around = Around(around.watch, owns_output=around.owns_output, scale=factor_of(steps[0]))
        except Unsure:
            return UNSURE
        if self._lead is not LinearStep:
            return self._pattern.run(input, around, *steps[1:] if self._lead else steps)
        weight, bias = steps[0].weight, steps[0].bias
        if bias is not None:
            around = Around(around.watch, bias, True, around.owns_output)
            bias = None if self._pattern.adds_bias else bias.detach()
        outcome = self._pattern.run(linear(input, weight, bias), around, *steps[1:])
        if isinstance(outcome, Declined):
            self._refused = input.shape, input.dtype  # The Linear now runs a second time, which must stay rare.
        return outcome


class PreNormAttempt:
    """For a window whose sum goes on into a norm. That is the first of its `takers`, and is tried with it first."""

    def __init__(self, pattern: Pattern, record: Record, *, has_lead: bool, place: str) -> None:
        self._with_norm = Attempt(PRE_NORM[pattern], record, has_lead=has_lead, place=place, is_last=False)
        self._alone = Attempt(pattern, record, has_lead=has_lead, place=place)
        self.decline = self._alone.decline

    def run(self, input: Any, steps: Sequence, takers: Sequence) -> Outcome | tuple[Tensor, Tensor]:
        """The sum, or the norm's result and the sum."""
        outcome = self._with_norm.run(input, (*steps, takers[0]), takers[1:])
        return self._alone.run(input, steps) if isinstance(outcome, Declined) else outcome


def reshaped_alike(normed: Tensor | None, total: Tensor) -> Tensor | None:
    """For a sum that was reshaped after its norm had been taken. None if its rows are no longer the same."""
    return normed.view(total.shape) if normed is not None and normed.shape[-1:] == total.shape[-1:] else None
