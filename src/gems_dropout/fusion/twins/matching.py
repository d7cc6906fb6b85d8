"""Chooses the pattern for a dropout, given guesses of the steps around it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gems_dropout.fusion.patterns import PATTERNS
from gems_dropout.fusion.patterns.pattern import Pattern
from gems_dropout.fusion.steps import DropoutStep, LinearStep, ScaleStep

REACH = max(len(each.kinds) for each in PATTERNS)  # No match takes a step that is further from its dropout.


class Match(NamedTuple):
    pattern: Pattern
    start: int
    stop: int
    wants_lead: bool  # which is the step before `start`
    wants_takers: bool


def _has_bias(step: object) -> bool:
    return type(step) is LinearStep and step.bias is not None


def _is_worth_leading(step: object, pattern: Pattern, own: Sequence[object]) -> bool:
    """Looking at a Linear costs each call time. That pays for its bias, or to know that the input is ours alone."""
    if type(step) is not pattern.lead:
        return False
    return type(step) is not LinearStep or _has_bias(step) or pattern.gains_by_owning_input(*own)


def leads_an_ending(step: object, drop: object) -> bool:
    """The same where a callee ends in the drop, and only its caller knows the pattern."""
    return _has_bias(step) if type(drop) is DropoutStep else type(step) is ScaleStep


def matches(steps: Sequence[object], at: int) -> Iterator[Match]:
    """Those around the dropout `steps[at]`, the best first. Each step's result goes to the next step."""
    for pattern in PATTERNS:
        start = at - pattern.drop_at
        stop = start + len(pattern.kinds)
        own = steps[max(start, 0) : stop]
        if start >= 0 and tuple(map(type, own)) == pattern.kinds and pattern.fits(*own):
            wants_lead = start > 0 and _is_worth_leading(steps[start - 1], pattern, own)
            yield Match(pattern, start, stop, wants_lead, pattern.gains_by_owning_output(*own))
