"""Another library's kernel for one of our ops wins, if it is registered while ours is there."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.runtime.targets import target
from gems_dropout.stock.table import ATTENTION_OPS, OPS

ceded: set[str] = set()  # the ops that are left to such a kernel


def _name_of(op: Any) -> object:
    return op.name() if hasattr(op, "name") else op


def reaching(name: str) -> set[str]:
    """Our ops in whose place stock would call that one."""
    if name in ATTENTION_OPS:
        return set(ATTENTION_OPS)
    return ({name} & OPS.keys()) | ({"dropout"} if name.startswith("native_dropout") else set())


class OwnLibrary(torch.library.Library):
    """It is no rival."""


@functools.cache
def watch_registrations(before: Callable[[set[str]], None]) -> None:
    """From now on, `before(ops)` is called ahead of each that would take those ops' calls."""
    register, device = torch.library.Library.impl, target.device_type.upper()
    keys = ("", device, f"Autograd{device}", "Autograd", "CompositeImplicitAutograd", "CompositeExplicitAutograd")

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        is_rival = library.ns == "aten" and not isinstance(library, OwnLibrary)
        if is_rival and (dispatch_key or library.dispatch_key) in keys and isinstance(name := _name_of(op_name), str):
            before(reaching(name.removeprefix("aten::").removesuffix(".default")))
        register(library, op_name, fn, dispatch_key, **options)

    torch.library.Library.impl = impl  # type: ignore[method-assign, assignment]
