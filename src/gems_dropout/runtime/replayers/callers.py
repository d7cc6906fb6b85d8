"""The threads that call our overrides of aten's ops, and how one of them gets past those to stock."""

import threading
from collections.abc import Callable
from typing import TypeVar

from gems_dropout.runtime.replayers.native import loading

Returned = TypeVar("Returned")

_callers: set[int] = set()


class _Caller(threading.local):
    """Made afresh for each thread when it first looks, so that noting the thread costs later calls nothing."""

    def __init__(self) -> None:
        self.wants_stock = False
        _callers.add(threading.get_ident())


caller = _Caller()


def want_stock(is_wanted: bool) -> None:
    """Meanwhile this thread's calls pass every override, uncounted."""
    caller.wants_stock = is_wanted
    if loading.module is not None:
        loading.module.want_stock(is_wanted)


def as_stock(function: Callable[..., Returned], *arguments: object) -> Returned:
    """The function's result, with every override passing this thread's calls on."""
    was_wanted = caller.wants_stock
    try:
        want_stock(True)
        return function(*arguments)
    finally:
        want_stock(was_wanted)


def has_other_callers() -> bool:
    """Whether another live thread has been inside an override, or imported the package."""
    if loading.module is not None:
        _callers.update(loading.module.take_callers())
    me = threading.get_ident()
    _callers.intersection_update({thread.ident for thread in threading.enumerate()})
    return any(ident != me for ident in tuple(_callers))
