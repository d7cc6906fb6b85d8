"""Compiles a new graph's kernels side by side, before it runs. Where its sizes change, those for all other sizes too.

These are guesses. A wrong one costs time, and a call that needs another kernel compiles it then.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gems_dropout.fusion.matching.dry_runs import Hint, evaluated
from gems_dropout.fusion.matching.normalise import symbols_of
from gems_dropout.fusion.matching.operations import example
from gems_dropout.runtime.plan import Launch, Plan
from gems_dropout.runtime.private import dynamo_private
from gems_dropout.runtime.replayers.loaded_plan import launches_of
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import plan_of
from gems_dropout.runtime.targets import target
from gems_dropout.tiling.vectors import MAX_WIDTH

# All that a kernel is told of a changing size when it is compiled: which of these is the widest vector to divide it.
WIDTHS = (1, 2, 4, MAX_WIDTH)


def _nearby(size: int, width: int) -> int:
    """A small one is likely a batch size, and stays. Picking SDPA's backend allocates operands of these sizes."""
    return size if size < MAX_WIDTH else size - size % MAX_WIDTH + width


def _hints(graph: Graph) -> Iterator[Hint]:
    yield dynamo_private.hint
    symbols = [*map(example, symbols_of(graph))]
    for width in WIDTHS if symbols else ():
        values = [(each, _nearby(dynamo_private.hint(each), width)) for each in symbols]
        yield functools.partial(dynamo_private.hint_with, values)


def _plan(call: Node, hint: Hint) -> Plan | None:
    with contextlib.suppress(Exception), dynamo_private.fake_mode(), dynamo_private.saving_nothing():
        operands: dict = map_arg(dict(call.kwargs), lambda each: evaluated(each, hint, hint))  # type: ignore[assignment]
        return plan_of(lambda: call.target(**operands))  # type: ignore[operator]
    return None


def _launches(calls: list[Node], device: torch.device) -> Iterator[Launch]:
    loading.is_native()
    for plan in filter(None, [_plan(call, hint) for hint in _hints(calls[0].graph) for call in calls]):
        yield from launches_of(plan, device)


def compile_kernels_of(graph: Graph) -> None:
    calls = [each for each in graph.nodes if each.meta.get("takes_fakes")]
    tensors = [example(each) for call in calls for each in call.all_input_nodes]
    for device in {each.device for each in tensors if isinstance(each, torch.Tensor) and target.serves(each)}:
        target.compile_ahead(_launches(calls, device), device)
