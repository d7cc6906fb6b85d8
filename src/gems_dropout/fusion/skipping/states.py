"""Describes all that a branch's code may go by. What has been shown of a branch holds while its description does."""

import types
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.nn import Module

from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.guards.callees import is_bare, why_not_bare
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import BUFFERS, CHILDREN, PARAMETERS
from gems_dropout.runtime.targets import target

MAX_ITEMS = 64  # A longer container counts by its length.
MAX_DEPTH = 3  # of containers

_SCALARS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device, torch.Size})
_BOOKKEEPING = frozenset(vars(Module())) - {"training"} | {MARK}


class State:
    """`key` leads to no module or tensor. It raises `Declined` if a module in it is hooked."""

    def __init__(self, inputs: Sequence[Any], attributes: Collection[str] | None, *, minds_hooks: bool = True) -> None:
        """The first input is the branch's own module, of whose children it uses those among its `attributes`."""
        self.tensors: list[torch.Tensor] = []
        self._seen, self._minds_hooks = set[int](), minds_hooks
        module, *others = inputs
        own, kind = vars(module), target.device_type
        is_known = attributes is not None and all(
            any(name in each for each in (own, *self._holders(own))) for name in attributes
        )
        thread = torch.is_grad_enabled(), torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        self.key = thread, self._members(module, attributes if is_known else None), *[self._of(each) for each in others]

    @staticmethod
    def _holders(own: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        return own[CHILDREN], own[PARAMETERS], own[BUFFERS]

    def _members(self, module: Module, names: Collection[str] | None = None) -> tuple:
        self._seen.add(id(module))
        own, describe = module.__dict__, self._of
        values = [value for name, value in own.items() if name not in _BOOKKEEPING]
        for holder in self._holders(own):
            values += holder.values() if names is None else [each for name, each in holder.items() if name in names]
        return tuple([each if type(each) in _SCALARS else describe(each) for each in values])

    def _of(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return id(kind), value.is_nested or value.shape, value.dtype, value.requires_grad
        if isinstance(value, Module):
            if id(value) in self._seen:
                return None
            if self._minds_hooks and not is_bare(value):
                raise Declined(why_not_bare(value))
            return id(kind), id(getattr(kind.forward, "__code__", None)), self._members(value)
        if isinstance(value, tuple | list | set | dict):
            items = value.values() if isinstance(value, dict) else value
            is_small = len(value) <= MAX_ITEMS and depth < MAX_DEPTH
            return tuple([self._of(each, depth + 1) for each in items]) if is_small else len(value)
        if kind is types.FunctionType:
            return id(value.__code__)
        return id(kind), *[each for each in getattr(value, "__dict__", {}).values() if type(each) in _SCALARS]
