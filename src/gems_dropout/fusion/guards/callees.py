"""What a call would do to its input now, as a step, or why it has to be made as it is.

A module counts by the function that its `forward` calls, so its class may be anybody's.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from gems_dropout.fusion.guards import inert
from gems_dropout.fusion.guards.readers import reader_for
from gems_dropout.fusion.lifetimes import keep_by_id
from gems_dropout.fusion.steps import (
    BUILTIN_MAKERS,
    SUMS,
    AddStep,
    DropoutStep,
    IdentityStep,
    Step,
    maker_in_python,
)
from gems_dropout.fusion.unsure import Unsure
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import (
    GLOBAL_HOOKS,
    MODULE_CALL,
)


class Hooked(Declined):
    """Calling the module would run more than its `forward`, which does the `step`."""

    def __init__(self, module: Module, step: Step) -> None:
        super().__init__(f"a {type(module).__name__} is hooked, wrapped or compiled")
        self.step = step


Found = Step | Declined | None  # None if it is no step


def _hooked(module: Module, step: Found) -> Found:
    return step if step is None or isinstance(step, Declined) else Hooked(module, step)


def unhooked(step: Found) -> Found:
    return step.step if type(step) is Hooked else step


def _no_step(*arguments: object, **keywords: object) -> None:
    return None


class _Makers(dict[object, Callable[..., Found]]):
    """`makers[function](*arguments)` is for `function(input, *arguments)`. Either part may raise `TypeError`."""

    def __missing__(self, function: object) -> Callable[..., Found]:
        if maker := maker_in_python(function):
            return self.setdefault(function, maker)
        if type(function) is functools.partial and not function.args:
            return functools.partial(self[function.func], **function.keywords)
        return functools.partial(step_of, function) if isinstance(function, Module) else _no_step


makers = _Makers(BUILTIN_MAKERS)
_SUM_IDS = frozenset(map(id, SUMS))  # Comparing or hashing could run anybody's code.


def step_on_second(function: object, first: object) -> AddStep | None:
    """For `function(first, input)`. A sum into `first` is no step, since others may see that tensor."""
    return AddStep(first, True) if id(function) in _SUM_IDS else None


def step_of_call(function: object, /, *arguments: object, **keywords: object) -> Found:
    try:
        return makers[function](*arguments, **keywords)
    except TypeError:
        return None


def _no_kernel(owner: type) -> Declined:
    return Declined(f"no kernel does what {owner.__name__} does")


def _read_anew(module: Module) -> Found:
    owner: Any = type(module)
    names = {"code": owner.forward.__code__, "declined": _no_kernel(owner), **_READERS_NAMES}
    exec(reader_for(owner), names)
    return keep_by_id(_readers, owner, names["read"])(module)


_readers: dict[int, Callable[[Module], Found]] = {}  # for each living class
_READERS_NAMES = {
    **GLOBAL_HOOKS,
    "attribute": inert.attribute,
    "hooked": _hooked,
    "IdentityStep": IdentityStep,
    "makers": makers,
    "MODULE_CALL": MODULE_CALL,
    "ModuleType": types.ModuleType,
    "read_anew": _read_anew,
}


def step_of(callee: Any) -> Found:
    """For `callee(input)`."""
    try:
        if read := _readers.get(id(type(callee))):
            return read(callee)
        return _read_anew(callee) if isinstance(callee, Module) else makers[callee]()
    except (AttributeError, KeyError, TypeError, Unsure):
        return _no_kernel(type(callee))


def is_step(found: Found) -> bool:
    """Leaving hooks aside."""
    return isinstance(unhooked(found), Step)


def is_dropout(found: Found) -> bool:
    """Leaving hooks aside."""
    return type(unhooked(found)) is DropoutStep
