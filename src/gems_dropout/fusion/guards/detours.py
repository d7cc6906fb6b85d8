"""Attention may lie in a plain function, which a `forward` may pick only as it runs."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_KNOWN = 8  # functions, for one call

Bind = Callable[[Any], Callable[..., object]]  # makes the twin of a function, given one with the code that was read


class _Known(NamedTuple):
    code: types.CodeType
    bind: Bind | None
    twin: Any = None  # of the last function, unless that has a closure, which may hold tensors


class Detour:
    """For one call."""

    def __init__(self, read: Callable[[Any], Bind | None]) -> None:
        self._read = read
        self._known: dict[int, _Known] = {}  # by the code's id

    def instead_of(self, callee: Any) -> object:
        if type(callee) is not types.FunctionType:
            return callee
        if (known := self._known.get(id(code := callee.__code__))) is None:
            if len(self._known) >= MAX_KNOWN:
                self._known = {}
            known = self._known[id(code)] = _Known(code, self._read(callee))
        _, bind, twin = known
        if (
            twin
            and twin.__globals__ is callee.__globals__
            and twin.__defaults__ is callee.__defaults__
            and twin.__kwdefaults__ is callee.__kwdefaults__
        ):
            return twin
        twin = bind(callee) if bind else callee
        if bind and not callee.__closure__:
            self._known[id(code)] = known._replace(twin=twin)
        return twin
