"""Says which module each dropout of a graph belongs to, and what became of it."""

import collections
import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch.fx import Node

from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.capture.choosing import expected_droppings, is_dropout
from gems_dropout.fusion.matching.matcher import FusedCall
from gems_dropout.fusion.matching.matches import Match
from gems_dropout.fusion.matching.operations import operation_of, spelling
from gems_dropout.fusion.records import Dropping, NoPattern, Outline, Route, Shortfall
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.dynamo_private import module_paths
from gems_dropout.runtime.targets import target

BY_INDUCTOR = "inductor"  # the pattern of a dropout that lies in one of its kernels

_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_DEPTH = re.compile(r"drop_?path|stochastic_?depth", re.IGNORECASE)
_IN_THE_REPORT = {reasons.NOT_PLAIN: f"its tensors are not plain {target.device_type} tensors"}


class _Fused(NamedTuple):
    call: FusedCall
    unfused: Dropping
    shortfall: str | None

    def dropping(self, declines: Mapping[FusedCall, Declined]) -> Dropping:
        call, shortfall = self.call, self.shortfall
        while declined := declines.get(call):
            if not call.instead:
                obstacle = _IN_THE_REPORT.get(declined.reason, declined.reason)
                return self.unfused._replace(pattern=call.pattern, obstacle=obstacle)
            call, shortfall = call.instead[0], declined.reason if isinstance(declined, Shortfall) else shortfall
        return self.unfused._replace(route=Route.FUSED, pattern=call.pattern, obstacle=shortfall)


def _droppings(entries: Iterable[Dropping | _Fused], declines: Mapping[FusedCall, Declined]) -> tuple[Dropping, ...]:
    return tuple([each.dropping(declines) if isinstance(each, _Fused) else each for each in entries])


def _no_pattern(dropout: Node) -> NoPattern:
    def name(node: Node) -> str:
        ends = {"placeholder": "an input of its block", "output": "the end of its block"}
        return ends.get(node.op) or spelling(node).strip("_") or getattr(node.target, "__name__", "an op")

    before, after = name(dropout.all_input_nodes[0]), " and ".join(dict.fromkeys(map(name, dropout.users)))
    return NoPattern(f"no pattern fits a dropout that comes after {before}, and goes to {after or 'nothing'}")


def _obstacle_of_dropout(node: Node, modules: list[torch.nn.Module]) -> str:
    if operation_of(node).name:
        return _no_pattern(node)
    if node.kwargs.get("inplace") or any(node.args[3:]):
        return Obstacle.of("it works in place", Advice.NOT_IN_PLACE if any(map(is_dropout, modules[-1:])) else None)
    return "its p is not between 0 and 1"


def _as_written(node: Node, modules: list[torch.nn.Module]) -> Dropping | None:
    """Without its place. None unless it drops."""
    name, operation = spelling(node), operation_of(node).name
    if operation in ("dropout that is off", "attention that drops nothing"):
        return Dropping("", Route.IDLE)
    if name == "scaled_dot_product_attention":
        obstacle = "no kernel of ours takes its tensors" if operation else "its p is not between 0 and 1"
        return Dropping("", Route.STOCK, obstacle=obstacle, advice=Advice.ATTENTION)
    if name == "dropout":
        return Dropping("", Route.BACKEND, obstacle=_obstacle_of_dropout(node, modules))
    if "dropout" in name:
        return Dropping(
            "", Route.BACKEND, obstacle=f"only plain dropout and stochastic depth are fused, and this is {name}"
        )
    functions = [function for _, _, function in _FRAME.findall(node.stack_trace or "")]
    names = [*functions[-1:], *[type(each).__name__ for each in modules[-1:]]]
    if operation in ("bernoulli", "rand") and any(map(_DEPTH.search, names)):
        return Dropping("", Route.STOCK, obstacle=NoPattern("no pattern fits the ops around this stochastic depth"))
    return None


class Outliner:
    def __init__(self, root: torch.nn.Module) -> None:
        self._named = {id(module): (name, module) for name, module in root.named_modules()}
        self._found: dict[Node, tuple[str, Dropping | _Fused]] = {}  # with the module's name
        self._droppers: set[str] = set()  # the modules that call a dropout, which may be fused for a parent

    def _callers(self, node: Node) -> list[tuple[str, torch.nn.Module]]:
        """From the outermost on."""
        return [self._named[key] for key in module_paths(node) if key in self._named]

    def _holder(self, nodes: Iterable[Node]) -> str:
        """The name of the innermost module within which all were called."""
        stacks = [[name for name, module in self._callers(node) if not is_dropout(module)] for node in nodes]
        return ["", *[first for first, *others in zip(*stacks, strict=False) if {*others} <= {first}]][-1]

    def _place(self, node: Node) -> str:
        children = [name.rpartition(".")[2] for name, module in self._callers(node)[-1:] if is_dropout(module)]
        frames = [each for each in _FRAME.findall(node.stack_trace or "") if not each[0].startswith("<")]
        lines = [f"{os.path.basename(file)}:{line}" for file, line, _ in frames[-1:]]
        what = f"its child {children[0]}" if children else spelling(node)
        return " at ".join([what, *lines])

    def note_droppings(self, nodes: Iterable[Node]) -> None:
        """Before the graph is rewritten."""
        for node in nodes:
            if written := _as_written(node, [module for _, module in self._callers(node)]):
                self._found[node] = self._holder([node]), written._replace(place=self._place(node))

    def note_fused_calls(self, calls: Mapping[FusedCall, Match]) -> None:
        for node, (name, dropping) in self._found.items():
            if isinstance(dropping, Dropping) and (obstacles := node.meta.get("obstacles")):
                self._found[node] = name, dropping._replace(obstacle=obstacles[-1].reason)
        self._droppers = {name for name, _ in self._found.values()}
        for call, match in calls.items():
            unfused = self._found.get(match.draw, ("", Dropping(self._place(match.draw), Route.STOCK)))[1]
            assert isinstance(unfused, Dropping)
            obstacles = match.draw.meta.get("obstacles", ())
            shortfall = next((each.reason for each in obstacles if isinstance(each, Shortfall)), None)
            self._found[match.draw] = self._holder([match.draw, match.root]), _Fused(call, unfused, shortfall)

    def note_compiled(self) -> None:
        """Inductor fuses whatever else drops, but for SDPA."""
        for node, (name, found) in self._found.items():
            if isinstance(found, Dropping) and found.route is not Route.IDLE and "attention" not in spelling(node):
                obstacle = found.obstacle if node.meta.get("obstacles") else None
                self._found[node] = name, Dropping(found.place, Route.FUSED, BY_INDUCTOR, obstacle)

    def note_shortfall(self, reason: str) -> None:
        """Of the whole graph."""
        for node, (name, found) in self._found.items():
            is_fused = isinstance(found, _Fused)
            self._found[node] = name, found._replace(**{"shortfall" if is_fused else "obstacle": reason})  # type: ignore[arg-type]

    def outlines(self, *, is_whole: bool = True) -> dict[str, Outline]:
        """Unless the graph holds a whole call of the root, only those of the modules that drop in it."""
        entries: dict[str, list] = collections.defaultdict(list)
        for name, entry in self._found.values():
            entries[name].append(entry)
        for name, module in self._named.values() if is_whole else ():
            if name not in entries:  # It may have a dropout that it has not called.
                places = [each.place for each in expected_droppings(module) if name not in self._droppers]
                entries[name] = [Dropping(place, Route.IDLE) for place in places if "child" in place]
        return {name: functools.partial(_droppings, found) for name, found in entries.items()}
