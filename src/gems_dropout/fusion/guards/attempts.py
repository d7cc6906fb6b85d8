"""Offers a window to a pattern's kernel, once the guards have passed its steps and its input."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gems_dropout.fusion.guards.inert import Deferred
from gems_dropout.fusion.guards.journals import as_in_forward
from gems_dropout.fusion.guards.objections import is_bare_linear, objection_to
from gems_dropout.fusion.patterns.pattern import Around, Bias, Outcome, Pattern
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.saved_inputs import Watch
from gems_dropout.fusion.steps import AddStep, IdentityStep, LinearStep, linear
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


class Attempt:
    """For one window. If it declines, nothing has been drawn or written, and the window runs as it is."""

    def __init__(self, pattern: Pattern, record: Record, *, has_linear: bool) -> None:
        """With `has_linear`, the first step is a Linear ahead of the pattern."""
        self._pattern, self._record, self._has_linear = pattern, record, has_linear
        self._kinds = (LinearStep, *pattern.kinds) if has_linear else pattern.kinds
        self._sum_at = self._kinds.index(AddStep) if AddStep in self._kinds else 0
        self._around = Around(Watch(record), owns_input=has_linear)
        self._around_owning_output = dataclasses.replace(self._around, owns_output=True)
        self._adds_bias = pattern.bias is Bias.ADDED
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
        if type(outcome) is not Tensor:
            return self.decline(outcome)
        self._record.kernels_run += 1
        return outcome

    def decline(self, declined: Declined = UNSURE) -> Declined:
        if not self._has_linear:  # Otherwise the pattern is tried again without it.
            self._record.note(declined)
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
        if (is_deferred or self._has_linear) and not (target.serves(input) and is_plain_thread()):
            return NOT_PLAIN
        if is_deferred:
            try:
                steps[self._sum_at].residual = steps[self._sum_at].residual.result()
            except Unsure:
                return UNSURE
        if not self._has_linear:
            return self._pattern.run(input, around, *steps)
        weight, bias = steps[0].weight, steps[0].bias
        if bias is not None:
            around = Around(around.watch, bias, True, around.owns_output)
            bias = None if self._adds_bias else bias.detach()
        outcome = self._pattern.run(linear(input, weight, bias), around, *steps[1:])
        if type(outcome) is not Tensor:
            self._refused = input.shape, input.dtype  # The Linear now runs a second time, which must stay rare.
        return outcome
