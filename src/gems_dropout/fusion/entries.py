"""How a call of a fused module reaches its mark: its class's `forward` gets new code, which holds the old.

The class keeps its functions, and they keep their closures, decorators and source. No source is needed.
"""

import inspect
import types
from typing import Any

from gems_dropout.runtime.locks import fork_safe_lock

MARK = "_gems_dropout"  # the key in a fused module's `__dict__`

_ENTRY = (
    "lambda {cells}: lambda {parameters}: ran[0] "
    f"if {MARK!r} in getattr(a0, '__dict__', ()) and a0.{MARK} "
    f"and (ran := a0.{MARK}.enter(({{positional}}), {{named}})) "
    "else (lambda: ({cells}))({positional} **{named})"
)
_lock = fork_safe_lock()


def owner_of_forward(kind: type) -> type:
    return next(each for each in kind.__mro__ if "forward" in vars(each))


def forward_of(kind: type) -> Any:
    """Without its decorators."""
    forward = vars(owner_of_forward(kind))["forward"]
    return forward if isinstance(forward, staticmethod | classmethod) else inspect.unwrap(forward)


def can_have_entry(function: object) -> bool:
    return type(function) is types.FunctionType and function.__code__.co_argcount > 0


def has_entry(function: Any) -> bool:
    return can_have_entry(function) and function.__code__.co_names == ("getattr", MARK, "enter")


def _inner(code: types.CodeType) -> types.CodeType:
    return next(each for each in code.co_consts if isinstance(each, types.CodeType))


def _with_entry(own: types.CodeType) -> types.CodeType:
    """It is compiled under plain names, which then give way to the function's own."""
    has_rest, has_named = (bool(own.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
    count = own.co_argcount + own.co_kwonlyargcount
    names = [f"a{at}" for at in range(count + has_rest + has_named)]
    positional, by_name = names[: own.co_argcount], names[own.co_argcount : count]
    rest, named = [f"*{names[count]}"] if has_rest else [], [f"**{names[-1]}"] if has_named else []
    parameters = [*positional, *(rest or ["*"] * bool(by_name)), *by_name, *named]
    items = [f"{key!r}: {name}" for key, name in zip(own.co_varnames[own.co_argcount :], by_name, strict=False)]
    text = _ENTRY.format(
        cells="".join(f"c{at:04}, " for at in range(len(own.co_freevars))),
        parameters=", ".join(parameters),
        positional="".join(f"{each}, " for each in positional + rest),
        named="{" + ", ".join(items + named) + "}",
    )
    entry = _inner(_inner(compile(text, own.co_filename, "eval")))
    same = ("co_name", "co_qualname", "co_firstlineno", "co_posonlyargcount", "co_freevars")
    return entry.replace(
        co_consts=tuple(own if each is _inner(entry) else each for each in entry.co_consts),
        co_varnames=(*own.co_varnames[: len(names)], "_gems_dropout_ran"),
        **{name: getattr(own, name) for name in same if hasattr(own, name)},
    )


def give_entry(function: Any) -> None:
    with _lock:
        if can_have_entry(function) and not has_entry(function):
            function.__code__ = _with_entry(function.__code__)
