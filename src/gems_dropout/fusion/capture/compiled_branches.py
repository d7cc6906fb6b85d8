"""With `skip_dropped` and `inductor`, a branch is compiled for any number of samples."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from gems_dropout.fusion.capture.inductor import compiled_program
from gems_dropout.fusion.capture.outlines import Outliner
from gems_dropout.fusion.capture.turns import capturing
from gems_dropout.fusion.matching.subgraphs import Program
from gems_dropout.fusion.settings import DEFAULTS
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import dynamo_private
from gems_dropout.runtime.replayers.callers import as_stock

MAX_GRAPHS_FOR_A_BRANCH = 4


class _Rules(dynamo_private.Rules):
    """The code is a graph's, so Dynamo is faithful to it. It is here for its guards and its symbolic sizes."""

    def compiled(self, module: GraphModule, inputs: list) -> Callable[..., object]:
        return compiled_program(module, inputs, DEFAULTS, Outliner(torch.nn.Module())).run


class BranchCompiler:
    """For one branch, which has a program for each shape of a sample."""

    def __init__(self) -> None:
        self._programs: dict[str, Program] = {}  # by their text
        self._frames: list[tuple[Any, dynamo_private.Frame]] = []  # The oldest that holds runs, in both passes.
        self._is_closed = False

    def __call__(self, program: Program, batched: Sequence[int]) -> Callable[..., Any]:
        """`batched` says which of its inputs have the samples."""
        if not self._is_closed:
            self._programs.setdefault(program.text, program)
        return functools.partial(self._run, self._programs.get(program.text, program).run, batched)

    def _capture(self, function: Any, inputs: tuple) -> dynamo_private.Frame:
        if len(self._frames) >= MAX_GRAPHS_FOR_A_BRANCH:
            raise Declined(f"it has been compiled for {MAX_GRAPHS_FOR_A_BRANCH} shapes")
        with capturing():
            frame = as_stock(dynamo_private.capture, function, inputs, {}, _Rules(), dynamo_private.new_history())
        self._frames.append((function, frame))
        return frame

    def _run(self, function: Any, batched: Sequence[int], *inputs: Any) -> Any:
        given = {"function": function, "arguments": inputs, "keywords": {}}
        frame = next((frame for traced, frame in self._frames if traced is function and frame.holds(given)), None)
        if not (frame or self._is_closed):
            try:
                for at in batched:
                    dynamo_private.allow_any_size(inputs[at], 0)
                frame = self._capture(function, inputs)
            except Exception as error:
                self._is_closed, cause = True, dynamo_private.cause_of(error)
                message = f"gems_dropout: a branch that skips dropped samples is not compiled, because {cause}."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
        return frame.call(function, inputs, {}) if frame else function(*inputs)
