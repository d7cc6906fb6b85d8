"""Why no kernel can stand in for some calls."""

from collections.abc import Sequence
from typing import Any

from gems_dropout.fusion.records import NOT_DROPPING
from gems_dropout.fusion.steps import DropoutStep, DropPathStep, DropStep, LinearStep
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES

_PLAIN_BIASES = (type(None), *PLAIN_CLASSES)
_UNKNOWN_FUNCTION = Declined("a function has been replaced, or has settings that no kernel has")
CHILDREN_CHANGED = Declined("its children have changed: call fuse() again")
_WRAPPED_WEIGHT = Declined("its Linear's weight or bias is no plain tensor")
_ODD_SETTINGS = Declined("its dropout's p is no number, or its training no bool")
_IN_PLACE = Declined("its dropout works in place")
_ODD_P = Declined("its dropout's p is not between 0 and 1")


def _objection_to_dropout(step: DropStep) -> Declined | None:
    p = step.p
    if not isinstance(p, (float, int)) or type(step.training) is not bool:
        return _ODD_SETTINGS
    if p == 0 or not step.training:
        return NOT_DROPPING
    if step.inplace:
        return _IN_PLACE
    return None if 0 < p < 1 else _ODD_P


def objection_to(steps: Sequence[Any], kinds: tuple[type, ...]) -> Declined | None:
    """For what the calls would do now, where a pattern has steps of those kinds."""
    at = 0  # This runs on every call, so it makes no `zip`.
    for kind in kinds:
        step, at = steps[at], at + 1
        if (found := type(step)) is not kind:
            return step if isinstance(step, Declined) else CHILDREN_CHANGED if step else _UNKNOWN_FUNCTION
        if found is DropoutStep:
            if declined := _objection_to_dropout(step):
                return declined
        elif found is DropPathStep:
            if declined := _objection_to_dropout(step) or (None if step.recipe else _UNKNOWN_FUNCTION):
                return declined
        elif found is LinearStep and not (type(step.weight) in PLAIN_CLASSES and type(step.bias) in _PLAIN_BIASES):
            return _WRAPPED_WEIGHT
    return None


def is_bare_linear(step: object) -> bool:
    """Whether nothing hooks, wraps or quantises it."""
    return not objection_to((step,), (LinearStep,))
