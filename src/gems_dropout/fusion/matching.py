"""Chooses the pattern for a dropout, given the steps around it."""

from collections.abc import Callable, Sequence
from typing import Any

from gems_dropout.fusion.patterns import PATTERNS
from gems_dropout.fusion.patterns.pattern import Bias, Pattern
from gems_dropout.fusion.steps import DropoutStep, LinearStep

NO_PATTERN = "no pattern fits what comes before and after its dropout"


def best_match(
    steps: Sequence[Any], at: int, *, is_changed_later: Callable[[int], bool] = lambda index: False
) -> tuple[Pattern, range] | None:
    """The pattern around the dropout `steps[at]`, and the steps that it takes, with a Linear before it if it can.

    Each step's result goes to the next step alone. `is_changed_later` tells of a step's input.
    """
    for pattern in PATTERNS:
        start = at - pattern.kinds.index(DropoutStep)
        stop = start + len(pattern.kinds)
        own = steps[max(start, 0) : stop]
        if start < 0 or tuple(map(type, own)) != pattern.kinds or not pattern.fits(*own):
            continue
        is_exposed = pattern.saves_input and is_changed_later(start)
        linear = steps[start - 1] if start and pattern.bias is not Bias.IGNORED else None
        # Looking at a Linear costs each call time. That pays for its bias, or to know that the input is ours alone.
        if type(linear) is LinearStep and (linear.bias is not None or is_exposed or getattr(own[0], "inplace", False)):
            return pattern, range(start - 1, stop)
        if not is_exposed:
            return pattern, range(start, stop)
    return None
