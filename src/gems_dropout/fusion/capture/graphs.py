"""A captured graph, and what becomes of a call in which it raises."""

import dataclasses
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.records import GRAPHS_FILE, Outline
from gems_dropout.runtime import generator
from gems_dropout.runtime.private import torch_private

MAX_FAILURES = 3


class Call(NamedTuple):
    """Of a `forward`."""

    function: Any
    arguments: tuple  # the module first
    keywords: dict


class RaisedHere(Exception):
    """Shows the model's own lines, for an error after which they cannot run again."""


@dataclasses.dataclass(eq=False)
class CapturedGraph:
    run: Callable[[Any, tuple, dict], object]
    dynamos_guards: Callable[[dict], bool]
    own_guard: Callable[[], bool]
    dead_objects: list
    take_declines: Callable[[], dict]
    draws_on: tuple[torch.device, ...]
    has_side_effects: bool  # in Python, which are replayed after the graph
    writes_inputs: bool
    outlines: dict[str, Outline]  # by the name of each module that it covers
    text: str
    stacks: dict[str, str]  # the model's lines, by the name of a node
    cost: int  # in instructions traced
    failures: int = 0
    failure: str | None = None  # why it is no longer run

    def holds(self, given: dict) -> bool:
        return self.dynamos_guards(given) and self.own_guard() and not self.dead_objects

    def result_of(self, call: Call) -> tuple[object] | None:
        """None if the module's own code is to run instead. That then raises, catches and counts as it always does."""
        positions = [generator.position(each) for each in self.draws_on]
        try:
            return (self.run(*call),)
        except Exception as error:
            if torch_private.ends_recomputation(error):
                raise
            if self.writes_inputs or None in positions:
                raise error from RaisedHere(f"\n{self._stack_of(error)}")
            self.failures += not isinstance(error, torch.OutOfMemoryError)
            if self.failures >= MAX_FAILURES:
                self.failure = f"its graph keeps raising {type(error).__name__}"
        for device, position in zip(self.draws_on, positions, strict=True):
            generator.rewind(device, position)
        return None

    def _stack_of(self, error: Exception) -> str:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == GRAPHS_FILE]
        names = re.findall(r"\w+", self.text.split("\n")[lines[0] - 1]) if lines else []
        return next((self.stacks[name] for name in names if name in self.stacks), "")
