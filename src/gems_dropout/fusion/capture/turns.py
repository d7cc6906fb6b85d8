"""One thread captures at a time."""

import contextlib
import gc
import threading
from collections.abc import Iterator

from gems_dropout.runtime import progress
from gems_dropout.runtime.locks import fork_safe_lock

_lock = fork_safe_lock()
_capturing: set[int] = set()  # the thread that holds it


def is_capturing() -> bool:
    return threading.get_ident() in _capturing


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Dynamo leaves the call's tensors in reference cycles. While those stay young, they are quick to collect."""
    with _lock, progress.preparing("graph"):
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            _capturing.add(threading.get_ident())
            yield
        finally:
            _capturing.clear()
            gc.collect(0)
            if was_collecting:
                gc.enable()
