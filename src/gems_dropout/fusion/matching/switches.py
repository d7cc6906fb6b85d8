"""The nodes that switch autocast or autograd. A graph has no `with`, so an error would leave them switched."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from gems_dropout.runtime.private import dynamo_private

_thread = threading.local()


def enter_autocast(*settings: Any) -> None:
    _thread.entered.append(contextlib.ExitStack())
    _thread.entered[-1].enter_context(torch.autocast(*settings))


def exit_autocast(entered: None) -> None:
    _thread.entered.pop().close()


# Each of Dynamo's, and what runs in its place within `undone`.
SWITCHES: dict[object, Any] = {
    dynamo_private.ENTER_AUTOCAST: enter_autocast,
    dynamo_private.EXIT_AUTOCAST: exit_autocast,
    dynamo_private.SET_GRAD_ENABLED: dynamo_private.SET_GRAD_ENABLED,
}


@contextlib.contextmanager
def undone(*, only_on_error: bool = False) -> Iterator[None]:
    entered, is_grad_enabled = vars(_thread).setdefault("entered", []), torch.is_grad_enabled()
    depth, is_due = len(entered), True
    try:
        yield
        is_due = not only_on_error
    finally:
        if is_due:
            while len(entered) > depth:
                entered.pop().close()
            torch.set_grad_enabled(is_grad_enabled)


@contextlib.contextmanager
def switched_as_at(node: Node) -> Iterator[None]:
    with undone():
        for each in node.graph.nodes:
            if each < node and each.target in SWITCHES:
                SWITCHES[each.target](*each.args)
        yield
