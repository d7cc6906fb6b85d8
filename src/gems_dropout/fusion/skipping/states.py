"""Describes all that a branch's code may go by. What has been shown of a branch holds while its description does.

This runs on every call. So a parameter or a buffer counts by its class alone: no value or shape of one can mix samples
in a branch that has been shown not to.
"""

import types
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn import Module

from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.guards.callees import is_bare
from gems_dropout.runtime.private.torch_private import BUFFERS, CHILDREN, PARAMETERS
from gems_dropout.runtime.targets import target

MAX_ITEMS = 64  # A longer container counts by its length.
MAX_DEPTH = 3  # of containers

_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size})
_BOOKKEEPING = frozenset(vars(Module())) - {"training"} | {MARK}


class State:
    """Its `key` leads to no module or tensor."""

    def __init__(self, inputs: Sequence[Any], attributes: Collection[str] | None) -> None:
        """The first input is the branch's own module, of whose children it uses those among its `attributes`."""
        self.hooked: Module | None = None
        self._tensors: list = []
        self._modules: dict[int, dict] = {}  # the `__dict__` of each, by its id
        self._parts: list = []
        module, *others = inputs
        own, kind = module.__dict__, target.device_type
        children, named = own[CHILDREN], attributes or ()
        if attributes is not None and all(
            each in children or each in own or each in own[PARAMETERS] or each in own[BUFFERS] for each in named
        ):
            children = {name: children[name] for name in named if name in children}
        self._add_members(module, children)
        for each in others:
            self._add(each)
        self.key = (
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            *self._parts,
        )

    @property
    def tensors(self) -> list[torch.Tensor]:
        held = [each for own in self._modules.values() for key in (PARAMETERS, BUFFERS) for each in own[key].values()]
        return [each for each in self._tensors + held if each is not None]

    def _add_members(self, module: Module, children: dict[str, Any]) -> None:
        self._modules[id(module)] = own = module.__dict__
        parts = self._parts
        parts += map(type, own[PARAMETERS].values())
        parts += map(type, own[BUFFERS].values())
        for name in own.keys() - _BOOKKEEPING:
            if type(value := own[name]) in _SCALARS:
                parts.append(value)
            else:
                self._add(value)
        for child in children.values():
            self._add(child)

    def _add(self, value: Any, depth: int = 0) -> None:
        kind, parts = type(value), self._parts
        if kind in _SCALARS:
            parts.append(value)
        elif isinstance(value, Module):
            parts += id(kind), id(getattr(kind.forward, "__code__", None))
            if id(value) not in self._modules:
                self.hooked = self.hooked if is_bare(value) else value
                self._add_members(value, value.__dict__[CHILDREN])
        elif isinstance(value, (tuple, list, set, dict)):
            parts.append(len(value))
            if len(value) <= MAX_ITEMS and depth < MAX_DEPTH:
                for each in value.values() if isinstance(value, dict) else value:
                    self._add(each, depth + 1)
        elif isinstance(value, torch.Tensor):
            self._tensors.append(value)
            parts += id(kind), value.is_nested or value.shape, value.dtype, value.requires_grad
        elif kind is types.FunctionType:
            parts.append(id(value.__code__))
        else:
            parts += id(kind), *[each for each in getattr(value, "__dict__", {}).values() if type(each) in _SCALARS]
