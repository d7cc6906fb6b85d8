"""What a call would do to its input now, as a step, or why it has to be made as it is.

A module counts by the function that its `forward` calls, so its class may be anybody's.
"""

import ast
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Module

from gems_dropout.fusion.guards import inert
from gems_dropout.fusion.guards.class_facts import keep_for_class
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.records import NOT_DROPPING
from gems_dropout.fusion.steps import (
    BUILTIN_MAKERS,
    SUMS,
    AddStep,
    DropoutStep,
    IdentityStep,
    LinearStep,
    Step,
    maker_in_python,
)
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import (
    GLOBAL_HOOKS,
    IS_ONLY_FORWARD,
    MODULE_CALL,
    PARAMETERS,
    PLAIN_CLASSES,
)

_PLAIN_BIASES = (type(None), *PLAIN_CLASSES)
_UNKNOWN_FUNCTION = Declined("a function has been replaced, or has settings that no kernel has")
CHILDREN_CHANGED = Declined("its children have changed: call fuse() again")
_WRAPPED_WEIGHT = Declined("its Linear's weight or bias is no plain tensor")
_ODD_SETTINGS = Declined("its dropout's p is no number, or its training no bool")
_IN_PLACE = Declined("its dropout works in place")
_ODD_P = Declined("its dropout's p is not between 0 and 1")


class Hooked(Declined):
    """Calling the module would run more than its `forward`, which does the `step`."""

    def __init__(self, module: Module, step: Step) -> None:
        super().__init__(f"a {type(module).__name__} is hooked, wrapped or compiled")
        self.step = step


Found = Step | Declined | None  # None if it is no step


def _hooked(module: Module, step: Found) -> Found:
    return step if step is None or isinstance(step, Declined) else Hooked(module, step)


def unhooked(step: Found) -> Found:
    return unhooked(step.step) if type(step) is Hooked else step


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


def step_on_second(function: object, first: object) -> AddStep | None:
    """For `function(first, input)`. A sum into `first` is no step, since others may see that tensor."""
    return AddStep(first, True) if function in SUMS else None


def step_of_call(function: object, /, *arguments: object, **keywords: object) -> Found:
    try:
        return makers[function](*arguments, **keywords)
    except TypeError:
        return None


# Each class of module gets its own. Straight code takes a third of the time of looking it all up.
_READER = """
def read(module):
    forward, own = (owner := type(module)).forward, module.__dict__
    if forward.__code__ is not code:
        return read_anew(module)
    step = {step}
    return step if owner.__call__ is MODULE_CALL and {is_only_forward} else hooked(module, step)
"""
_readers: dict[int, Callable[[Module], Found]] = {}


def _operand_text(node: ast.AST, owner: type, definition: source.Definition) -> str:
    module, *others = *definition.code.co_varnames, *definition.code.co_freevars
    match node:
        case ast.Constant():
            return ast.unparse(node)
        case ast.Name(name) if name not in (module, *others):
            return f"forward.__globals__[{name!r}]"
        case ast.Attribute(ast.Name(id), name) if id == module:
            name = definition.mangled(name)
            in_general = f"attribute(module, {name!r})"
            if inert.is_class_attribute(owner, name) or not inert.has_usual_lookup(owner):
                return in_general
            parameters = f"own[{PARAMETERS!r}]"
            as_parameter = f"{parameters}[{name!r}] if {name!r} in {parameters} else {in_general}"
            return f"(module.{name} if {name!r} in own else {as_parameter})"
        case ast.Attribute(value, name):
            holder, name = _operand_text(value, owner, definition), definition.mangled(name)
            in_general = f"attribute(holder, {name!r})"
            return f"(holder.__dict__[{name!r}] if type(holder := {holder}) is ModuleType else {in_general})"
    raise inert.Unsure


def _step_text(owner: type, forward: object) -> str:
    """The code that gives the step, if `forward` just returns a function of its input."""
    definition = source.Definition.of(forward)
    tree, code = source.tree_of(definition), definition.code
    input = code.co_varnames[1] if code.co_argcount == code.co_nlocals == 2 else None
    match tree.body:
        case [ast.Return(ast.Name(name))] if name == input:
            return "IdentityStep()"
        case [ast.Return(ast.Call(function, [ast.Name(name), *rest], keywords))] if name == input:
            callee, *parts = [_operand_text(each, owner, definition) for each in (function, *rest)]
            parts += [f"{each.arg}={_operand_text(each.value, owner, definition)}" for each in keywords if each.arg]
            if all(each.arg for each in keywords):
                return f"makers[{callee}]({', '.join(parts)})"
    raise inert.Unsure


def _no_kernel(owner: type) -> Declined:
    return Declined(f"no kernel does what {owner.__name__} does")


def _read_anew(module: Module) -> Found:
    owner: Any = type(module)
    names = {"code": owner.forward.__code__, "declined": _no_kernel(owner), **_READERS_NAMES}
    try:
        step = _step_text(owner, inert.class_attribute(owner, "forward"))
    except (source.Unreadable, inert.Unsure):
        step = "declined"
    exec(_compiled_reader(step), names)
    return keep_for_class(_readers, owner, names["read"])(module)


@functools.lru_cache(maxsize=source.MAX_FUNCTIONS)
def _compiled_reader(step: str) -> types.CodeType:
    return compile(_READER.format(step=step, is_only_forward=IS_ONLY_FORWARD), "<gems_dropout's guard>", "exec")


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
    except (AttributeError, KeyError, TypeError, inert.Unsure):
        return _no_kernel(type(callee))


def is_step(found: Found) -> bool:
    """Leaving hooks aside."""
    return isinstance(unhooked(found), Step)


def _objection_to_dropout(step: DropoutStep) -> Declined | None:
    p = step.p
    if not isinstance(p, (float, int)) or type(step.training) is not bool:
        return _ODD_SETTINGS
    if p == 0 or not step.training:
        return NOT_DROPPING
    if step.inplace:
        return _IN_PLACE
    return None if 0 < p < 1 else _ODD_P


def objection_to(steps: Sequence[Any], kinds: tuple[type, ...]) -> Declined | None:
    """Why no kernel can stand in for those calls, where a pattern has steps of those kinds."""
    at = 0  # `zip` would double the time.
    for kind in kinds:
        step, at = steps[at], at + 1
        if (found := type(step)) is not kind:
            return step if isinstance(step, Declined) else CHILDREN_CHANGED if step else _UNKNOWN_FUNCTION
        if found is DropoutStep:
            if declined := _objection_to_dropout(step):
                return declined
        elif found is LinearStep and not (type(step.weight) in PLAIN_CLASSES and type(step.bias) in _PLAIN_BIASES):
            return _WRAPPED_WEIGHT
    return None


def is_bare_linear(step: Found) -> bool:
    """Whether nothing hooks, wraps or quantises it."""
    return not objection_to((step,), (LinearStep,))
