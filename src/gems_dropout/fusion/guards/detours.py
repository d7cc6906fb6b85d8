"""Attention may lie in a plain function, which a `forward` may pick only as it runs."""

import types
from collections.abc import Callable
from typing import Any

MAX_KNOWN = 8  # functions, for one call

Bind = Callable[[Any], Callable[..., object]]  # makes the twin of a function, given one with the code that was read


def names_a_softmax(function: object) -> bool:
    """A quick test, which spares reading most functions."""
    return type(function) is types.FunctionType and any(
        "softmax" in name.lower() for name in function.__code__.co_names
    )


class Detour:
    """For one call. It keeps no function, so a twin always has its function's present closure and defaults."""

    def __init__(self, read: Callable[[Any], Bind | None]) -> None:
        self._read = read
        self._known: dict[int, tuple[types.CodeType, Bind | None]] = {}  # by the code's id

    def instead_of(self, callee: Any) -> object:
        if type(callee) is not types.FunctionType:
            return callee
        if (known := self._known.get(id(code := callee.__code__))) is None:
            if len(self._known) >= MAX_KNOWN:
                self._known = {}
            known = self._known[id(code)] = code, self._read(callee) if names_a_softmax(callee) else None
        return known[1](callee) if known[1] else callee
