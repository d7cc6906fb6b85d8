"""The modules within which the nodes of a user's graph were called, when it was traced and each time that it runs."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch.fx import Node

from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.records import EXCLUDED, records
from gems_dropout.fusion.settings import Settings
from gems_dropout.runtime.private import dynamo_private, torch_private


@functools.lru_cache(maxsize=1024)
def _code_for(path: str) -> CodeType:
    return compile(path, "<path>", "eval")


def _module_at(path: str, scope: dict[str, Any]) -> torch.nn.Module | None:
    """None for one that the traced code made, or that a loop's variable named."""
    with contextlib.suppress(Exception):
        if isinstance(found := eval(_code_for(path), scope), torch.nn.Module):
            return found
    return None


def running_module(traced: CodeType, path: str) -> torch.nn.Module | None:
    """For a compiled graph that is being called. Blocks that are alike share one."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (frame.f_code.co_filename, frame.f_code.co_firstlineno) == (traced.co_filename, traced.co_firstlineno):
            return _module_at(path, dynamo_private.scope_of(frame))
    return None


def _trains_fused(module: torch.nn.Module) -> bool:
    return bool(vars(module).get(MARK)) and vars(module)["training"]


class Callers:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.code, scope = dynamo_private.traced_frame()
        firsts = [path for node in nodes for path in [*dynamo_private.module_paths(node).values()][:1]]
        own = [*map(dynamo_private.path_of_local, self.code.co_varnames[:1] if self.code else ())]
        self.roots: dict[str, torch.nn.Module] = {}  # by their paths from the frame
        self._within: dict[int, tuple[str, torch.nn.Module]] = {}  # each module by its id, with its root's path
        for path in dict.fromkeys(own + firsts):
            if (root := _module_at(path, scope)) is not None and id(root) not in self._within:
                self.roots[path] = root
                self._within = {id(each): (path, each) for each in root.modules()} | self._within
        self._own = next((path for path in own if path in self.roots), None)
        # After a graph break, only the stack shows whose code this is.
        self._around = torch_private.running_modules() + ([self.roots[self._own]] if self._own else [])

    @property
    def is_a_fused_model(self) -> bool:
        return any(_trains_fused(each) for module in {*self._around, *self.roots.values()} for each in module.modules())

    def _modules_at(self, node: Node) -> list[torch.nn.Module]:
        return self._around + [self._within[key][1] for key in dynamo_private.module_paths(node) if key in self._within]

    def root_at(self, node: Node) -> str | None:
        return next(
            (self._within[key][0] for key in dynamo_private.module_paths(node) if key in self._within), self._own
        )

    def settings_at(self, node: Node) -> Settings | None:
        """Those of the fused module that it is in."""
        return next((vars(each)[MARK].record.settings for each in self._modules_at(node) if _trains_fused(each)), None)

    def is_excluded(self, node: Node) -> bool:
        return any(id(each) in records and records[id(each)].reason == EXCLUDED for each in self._modules_at(node))
