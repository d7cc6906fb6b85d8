"""Lets `module.training` be true for one thread, and for the reads that decide dropout. Nothing is written."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

import torch

from gems_dropout.models.scripted import DroppingMethod
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo


class Block(Protocol):
    def covers(self, module: torch.nn.Module) -> bool: ...

    def switches_on(self, module: torch.nn.Module, reader: FrameType) -> bool: ...

    def switches_all_on(self, module: torch.nn.Module) -> bool | None:
        """For a compiler, which has no frames. None if that differs between the module's reads."""

    def dropping_version(self, method: Any) -> DroppingMethod | None:
        """Of a TorchScript method, if the block covers it."""


_blocks: list[Block] = []
_patches = contextlib.ExitStack()  # that stand while any block is open
_lock = fork_safe_lock()


class Flag:
    """Stands on `torch.nn.Module` while any block is open."""

    @hidden_from_dynamo  # It is still traced as part of a caller.
    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> object:
        if module is None:
            return self
        if "training" not in module.__dict__:
            raise AttributeError("training")  # A scripted module keeps it elsewhere.
        for block in tuple(_blocks):
            if block.covers(module):
                is_on = block.switches_all_on(module) if torch.compiler.is_dynamo_compiling() else None
                if block.switches_on(module, sys._getframe(1)) if is_on is None else is_on:
                    return True
        # PyTorch 2.11 would trace a lookup in the dict itself as another read of the attribute.
        return (module.__dict__.copy() if torch.compiler.is_dynamo_compiling() else module.__dict__)["training"]

    def __set__(self, module: torch.nn.Module, value: object) -> None:
        module.__dict__["training"] = value

    def __delete__(self, module: torch.nn.Module) -> None:
        del module.__dict__["training"]


def _stand_in_for_scripted_calls() -> None:
    """TorchScript reads its flags in C++."""
    method_class = torch.ScriptMethod
    call = vars(method_class)["__call__"]

    @hidden_from_dynamo
    def stand_in(method: Any, /, *arguments: object, **keywords: object) -> object:
        for block in tuple(_blocks):
            if (dropping := block.dropping_version(method)) and (bound := dropping.arguments_for(arguments, keywords)):
                return dropping.function(*bound)
        return call(method, *arguments, **keywords)

    method_class.__call__ = stand_in  # type: ignore[method-assign, assignment]
    _patches.callback(setattr, method_class, "__call__", call)


@contextlib.contextmanager
def asking(block: Block) -> Iterator[None]:
    with _lock:
        if not _blocks:
            torch.nn.Module.training = Flag()  # type: ignore[assignment]
            _patches.callback(delattr, torch.nn.Module, "training")
            if hasattr(torch, "ScriptMethod"):
                _stand_in_for_scripted_calls()
        _blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            _blocks.remove(block)
            if not _blocks:
                _patches.close()
