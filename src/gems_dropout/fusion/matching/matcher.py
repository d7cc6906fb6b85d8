"""Puts a fused call in the place of each match. Where that call declines, the nodes that it stands for run."""

import dataclasses
import operator
import threading
from collections.abc import Callable, Sequence

from torch.fx import Graph, Node

from gems_dropout.fusion.matching.effects import effects_of, note_effects
from gems_dropout.fusion.matching.formulas import Found
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.normalise import normalise, symbols_of
from gems_dropout.fusion.matching.subgraphs import program_of, subgraph
from gems_dropout.runtime.declining import Declined


class _Thread(threading.local):
    def __init__(self) -> None:
        self.declines: dict[FusedCall, Declined] = {}  # Whoever runs a graph takes them out.


thread = _Thread()


@dataclasses.dataclass(eq=False)
class FusedCall:
    pattern: str
    instead: list["FusedCall"]  # those that are tried if it declines


def _or_unfused(call: FusedCall, unfused: Callable[..., object]) -> Callable[..., object]:
    def or_unfused(result: object, *inputs: object) -> object:
        if not isinstance(result, Declined):
            return result
        thread.declines[call] = result
        return unfused(*inputs)

    return or_unfused


def _erase(node: Node) -> None:
    """With the dead nodes that use it."""
    while node.users:
        _erase(next(iter(node.users)))
    node.graph.erase_node(node)


def _with_fallback(fused: Node, call: FusedCall, match: Match, later_patterns: Sequence[Pattern]) -> Node:
    inputs = [*dict.fromkeys([*match.inputs, *symbols_of(fused.graph)])]
    unfused = subgraph(match.nodes, inputs, (match.root, *match.exposed) if match.exposed else match.root)
    call.instead += _rewrite(unfused, later_patterns)
    return fused.graph.call_function(_or_unfused(call, program_of(unfused).run), (fused, *inputs))


def _put_in(match: Match, replacement: Replacement, name: str, later_patterns: Sequence[Pattern]) -> FusedCall:
    graph, call, draws_on = match.root.graph, FusedCall(name, []), effects_of(match.draw).draws_on
    fused = graph.call_function(replacement.run, kwargs=dict(replacement.operands))
    fused.meta = {**match.draw.meta, "effects": dataclasses.replace(effects_of(match.draw), writes=frozenset())}
    fused.meta["takes_fakes"] = replacement.takes_fakes
    chosen = _with_fallback(fused, call, match, later_patterns) if replacement.may_decline else fused
    for at, result in enumerate((match.root, *match.exposed)):
        new = graph.call_function(operator.getitem, (chosen, at)) if match.exposed else chosen
        effects = dataclasses.replace(effects_of(result), writes=frozenset(), draws_on=draws_on, is_new=True)
        new.meta = {**result.meta, "effects": effects}
        result.replace_all_uses_with(new, lambda user: user not in match.nodes)
    for node in reversed(match.nodes):
        _erase(node)
    return call


def _replace(match: Match, pattern: Pattern, later_patterns: Sequence[Pattern]) -> FusedCall | None:
    graph, replacement = match.root.graph, None
    match.place.append(marker := graph.call_function(tuple))
    try:
        with graph.inserting_before(marker):
            replacement = pattern.replacement(match)
            return replacement and _put_in(match, replacement, pattern.name, later_patterns)
    finally:
        while not replacement and marker.prev is not match.place:
            graph.erase_node(marker.prev)
        graph.erase_node(marker)


def _first_at(root: Node, pattern: Pattern, later_patterns: Sequence[Pattern]) -> dict[FusedCall, Match]:
    declines = []
    for match in map(Match, pattern.term.matches(root, Found())):
        try:
            is_sound = (pattern.may_expose or not match.exposed) and match.is_sound()
            if is_sound and (call := _replace(match, pattern, later_patterns)):
                return {call: match}
        except Declined as declined:
            declines.append((match.draw, declined.with_traceback(None)))
    for draw, reason in declines[:1]:
        draw.meta.setdefault("obstacles", []).append(reason)
    return {}


def _rewrite(graph: Graph, patterns: Sequence[Pattern]) -> dict[FusedCall, Match]:
    calls: dict[FusedCall, Match] = {}
    for at, pattern in enumerate(patterns):
        for root in reversed(graph.nodes):  # So a longer match comes before a part of it.
            if not effects_of(root).is_dead:
                calls |= _first_at(root, pattern, patterns[at + 1 :])
    return calls


def fuse_graph(graph: Graph, patterns: Sequence[Pattern]) -> dict[FusedCall, Match]:
    """In place, while Dynamo's guards can still take in what is asked of symbolic sizes. Earlier patterns go first.

    Where a pattern declines, its reason is among the `obstacles` in the `meta` of the node that draws.
    """
    normalise(graph)
    note_effects(graph)
    return _rewrite(graph, patterns)
