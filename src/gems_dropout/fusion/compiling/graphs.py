"""Gives one graph of the user's `torch.compile` eager's masks and our kernels, and counts its runs."""

import functools
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from gems_dropout.compiled import options
from gems_dropout.compiled.layouts import note_eager_layouts, restore_layouts
from gems_dropout.compiled.origins import graph_modules, note_origins
from gems_dropout.fusion.capture.outlines import Outliner
from gems_dropout.fusion.compiling.callers import Callers, running_module
from gems_dropout.fusion.compiling.inlining import open_attention_layers
from gems_dropout.fusion.matching.effects import check_effects_are_known
from gems_dropout.fusion.matching.matcher import FusedCall, fuse_graph
from gems_dropout.fusion.matching.matches import Match
from gems_dropout.fusion.matching.switches import switched_as_at
from gems_dropout.fusion.patterns.compiled import patterns_ahead_of_inductor
from gems_dropout.fusion.records import Outline, Record, records
from gems_dropout.fusion.settings import DEFAULTS, Settings
from gems_dropout.fusion.tallies import Tally, count, tallies_for
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import dynamo_private, inductor_private, torch_private
from gems_dropout.runtime.private.inductor_private import Options
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.stock.table import OPS


class _Counter:
    """For one root of the graph."""

    def __init__(self, outlines: Mapping[str, Outline]) -> None:
        self._outlines = outlines
        self._tallies = weakref.WeakKeyDictionary[torch.nn.Module, tuple[Record | None, list[Tally]]]()

    def __call__(self, root: torch.nn.Module) -> None:
        known = self._tallies.get(root)
        if not known or known[0] is not records.get(id(root)):  # `unfuse` starts new records.
            tallies = tallies_for(root, self._outlines, {}, DEFAULTS)
            known = self._tallies[root] = records.get(id(root)), tallies
        count(known[1])


def _counting(compiled: Callable[..., Any], code: CodeType | None, counters: Mapping[str, _Counter]) -> Any:
    """The counters go by the paths of their roots from the frame of that code."""

    @functools.wraps(compiled)
    def counting(*inputs: object) -> object:
        for path, counter in counters.items():
            if code and (root := running_module(code, path)) is not None:
                counter(root)
        return compiled(*inputs)

    return counting if counters else compiled


class UsersGraph:
    def __init__(self, module: GraphModule, served: frozenset[str]) -> None:
        """`served` has the ops of `compiled=True`."""
        self._module, self._served = module, served
        self._callers = Callers(node for each in graph_modules(module) for node in each.graph.nodes)
        self._calls: dict[FusedCall, Match] = {}

    def _settings_at(self, node: Node) -> Settings | None:
        is_served = "dropout" in self._served and not self._callers.is_excluded(node)
        return self._callers.settings_at(node) or (DEFAULTS if is_served else None)

    def _fuse(self, module: GraphModule, outliners: Mapping[str, Outliner]) -> None:
        """And the graphs of its checkpoints. A graph is changed only if it gains a fused call."""
        graph = inductor_private.copy_of(module.graph)
        nodes = [*graph.nodes]
        try:
            self._note_droppings(nodes, outliners)  # for the report, if the rest fails
            for node in nodes:
                check_effects_are_known(node)
            open_attention_layers(graph)
            self._note_droppings(nodes := [*graph.nodes], outliners)
            calls = fuse_graph(graph, patterns_ahead_of_inductor(self._settings_at))
        except Exception as error:  # Dynamo allows more in a user's graph than can be run on fake tensors here.
            cause = error.reason if isinstance(error, Declined) else dynamo_private.cause_of(error)
            for node in nodes:
                node.meta["obstacles"] = [Declined(f"Inductor has all of its graph, because {cause}")]
            return
        if calls:
            module.graph = graph
        self._calls |= calls
        for node in [each for each in graph.nodes if dynamo_private.is_checkpoint(each.target)]:
            with switched_as_at(node):
                for body in [each for each in node.all_input_nodes if each.op == "get_attr"]:
                    self._fuse(module.get_submodule(body.target), outliners)  # type: ignore[arg-type]

    def _note_droppings(self, nodes: list[Node], outliners: Mapping[str, Outliner]) -> None:
        for path, outliner in outliners.items():
            outliner.note_droppings(
                each for each in nodes if self._callers.root_at(each) == path and self._settings_at(each)
            )

    def _fused(self) -> dict[str, _Counter]:
        outliners = {path: Outliner(root) for path, root in self._callers.roots.items()}
        self._fuse(self._module, outliners)
        for path, outliner in outliners.items():
            outliner.note_fused_calls(
                {call: match for call, match in self._calls.items() if self._callers.root_at(match.draw) == path}
            )
            outliner.note_compiled()
        return {path: _Counter(found) for path, each in outliners.items() if (found := each.outlines(is_whole=False))}

    def compiled(self, inputs: list, given: Options, inductor: Callable[[Options], Any]) -> Any:
        ops = frozenset(OPS) if self._callers.is_a_fused_model else self._served
        if not (ops and options.is_available()):
            return inductor(given)
        loading.is_native()
        note_origins(self._module)
        note_eager_layouts(self._module)
        with torch_private.dispatch_modes_removed():  # DDP compiles its parts of a graph under a fake mode.
            counters = self._fused()
        restore_layouts(self._module)
        return _counting(inductor(options.options_for(self._module, inputs, ops, given)), self._callers.code, counters)
