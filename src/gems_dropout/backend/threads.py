"""What the backend knows about the threads that call it."""

import threading

_callers: set[int] = set()


class _Caller(threading.local):
    """Made afresh for each thread when it first looks, so that noting the thread costs later calls nothing."""

    def __init__(self) -> None:
        self.wants_stock = False
        _callers.add(threading.get_ident())


caller = _Caller()


def has_other_callers() -> bool:
    """Whether another live thread has been inside an override, or imported the package."""
    me = threading.get_ident()
    _callers.intersection_update({thread.ident for thread in threading.enumerate()})
    return any(ident != me for ident in tuple(_callers))
