"""A fused module's class: a subclass of the same name, which differs in `forward` and pickles as the original."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.fusion.analysis import analyse
from gems_dropout.fusion.records import Record, records, remember
from gems_dropout.runtime.private import torch_private

MAX_CLASSES = 1024
_BASE = "_gems_dropout_base"


def unfused_class(module: torch.nn.Module) -> Any:
    """None if the module has no fused class. Others, such as FSDP, may have put a class of theirs on top of that."""
    return getattr(type(module), _BASE, None)


def record_of(module: torch.nn.Module) -> Record:
    """For a module of a fused class. A copy or a loaded one is read when it is first needed."""
    return records.get(id(module)) or remember(module, Record(analyse(module, unfused_class(module))))


def revive(constructor: Callable[..., Any], arguments: tuple) -> Any:
    """Pickles name this function, so its name and its module stay."""
    module = constructor(*arguments)
    module.__class__ = class_for(module, is_fused=True)
    return module


def _forward_over(base: Any) -> Callable[..., Any]:
    is_compiling, known, find_record, id_of = torch.compiler.is_compiling, records.get, record_of, id

    def forward(self: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        if is_compiling():
            return base.forward(self, *arguments, **keywords)
        return (known(id_of(self)) or find_record(self)).call(base.forward, self, arguments, keywords)

    # TorchScript reads the original's source, and looks its names up in this function's globals.
    names = getattr(inspect.unwrap(base.forward), "__globals__", globals())
    # Dynamo counts recompilations by code object, so each class gets its own.
    own = types.FunctionType(forward.__code__.replace(), names, closure=forward.__closure__)
    return functools.update_wrapper(own, base.forward)


@functools.lru_cache(maxsize=MAX_CLASSES)
def _fused_class(base: Any) -> type:
    def reduce(self: torch.nn.Module, protocol: int) -> tuple:
        constructor, arguments, *rest = base.__reduce_ex__(self, protocol)
        if type(self) is not fused:
            return constructor, arguments, *rest
        return revive, (constructor, tuple(base if each is fused else each for each in arguments)), *rest

    def replicate(self: torch.nn.Module) -> torch.nn.Module:
        replica = getattr(base, torch_private.REPLICATE)(self)
        remember(replica, record_of(self))
        return replica

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        "forward": _forward_over(base),
        "__reduce_ex__": reduce,
        torch_private.REPLICATE: replicate,
        _BASE: base,
    }
    fused = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(members))
    return fused


def class_for(module: torch.nn.Module, *, is_fused: bool) -> type:
    """The class that the module should have. Under another library's class ours stays, and its record decides."""
    own: Any = type(module)
    if is_fused:
        return own if unfused_class(module) else _fused_class(own)
    return vars(own).get(_BASE, own)
