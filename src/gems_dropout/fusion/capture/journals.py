"""Makes a checkpoint's recomputation go the way that its forward went, so that both save the same tensors.

A hook, a mode or the fusion itself may have come or gone in between.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from gems_dropout.fusion.entries import MARK


class Journal:
    def __init__(self) -> None:
        self._marks: dict[torch.nn.Module, object] = {}
        self._ways: dict[torch.nn.Module, list] = collections.defaultdict(list)
        self._unread: dict[torch.nn.Module, Iterator] = {}

    def note(self, module: torch.nn.Module, mark: object, way: object) -> None:
        self._marks[module] = mark
        self._ways[module].append(way)

    def recall(self, module: torch.nn.Module) -> Any:
        """None if its forward ran its own code."""
        return next(self._unread.get(module, iter(())), None)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._unread = {module: iter(ways) for module, ways in self._ways.items()}
        with contextlib.ExitStack() as stack:
            for module, mark in self._marks.items():
                if MARK not in vars(module):
                    vars(module)[MARK] = mark
                    stack.callback(vars(module).pop, MARK)
            yield
