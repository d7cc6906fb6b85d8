"""The nodes that switch autocast or autograd. A graph has no `with`, so an error would leave them switched."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from gems_dropout.runtime.private import dynamo_private

_thread = threading.local()


def enter_autocast(*settings: Any) -> None:
    _thread.entered.append(contextlib.ExitStack())
    _thread.entered[-1].enter_context(torch.autocast(*settings))


def exit_autocast(entered: None) -> None:
    _thread.entered.pop().close()


# Each of Dynamo's, and what runs in its place within `undone_on_error`.
SWITCHES: dict[object, Any] = {
    dynamo_private.ENTER_AUTOCAST: enter_autocast,
    dynamo_private.EXIT_AUTOCAST: exit_autocast,
    dynamo_private.SET_GRAD_ENABLED: dynamo_private.SET_GRAD_ENABLED,
}


@contextlib.contextmanager
def undone_on_error() -> Iterator[None]:
    entered, is_grad_enabled = vars(_thread).setdefault("entered", []), torch.is_grad_enabled()
    depth = len(entered)
    try:
        yield
    except BaseException:
        while len(entered) > depth:
            entered.pop().close()
        torch.set_grad_enabled(is_grad_enabled)
        raise
