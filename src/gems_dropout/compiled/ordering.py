"""Keeps every random op of a graph, ours or not, in the program's order, and keeps backward from running one again."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from gems_dropout.compiled.draws import define
from gems_dropout.runtime.private import inductor_private, torch_private

_SAVED = "gems_dropout saves"
# It does nothing. Being tagged as random keeps it in the graph.
_READ = define("read(Tensor result) -> ()", lambda result: None, lambda result: None, is_random=True)


def is_recomputed(node: Node) -> bool:
    """Whether a checkpoint has marked it."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def _draws(node: Node) -> bool:
    op: Any
    op, arguments = node.target, node.args
    if op is inductor_private.draw_and_save_state():
        op, *arguments = arguments  # type: ignore[assignment]
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    names = torch_private.argument_names(op)
    given: dict[str, Any] = dict(zip(names, arguments, strict=False)) | node.kwargs
    return "dropout_p" not in names or given.get("dropout_p", 0) != 0


def _results(node: Node) -> list[Node]:
    """The nodes for its tensors."""
    if isinstance(node.meta.get("val"), torch.Tensor):
        return [node]
    items = [user for user in node.users if user.target is operator.getitem]
    return [each for item in items for each in _results(item)]


def mark_draws_as_saved(graph: torch.fx.Graph) -> None:
    """In a checkpoint PyTorch restores the generator for a random op, and under a memory budget it does not."""
    for node in graph.nodes:
        if _draws(node) and not is_recomputed(node):
            for result in _results(node):
                result.meta[_SAVED] = True


def marked_as_saved(graph: torch.fx.Graph) -> list[Node]:
    return [node for node in graph.nodes if _SAVED in node.meta]


def _live_result(draw: Node) -> Node:
    """Inductor forgets a dependency on a result that nothing reads, so such a one gets a reader."""
    graph, results = draw.graph, _results(draw)
    if not results:
        with graph.inserting_after(draw):
            results = [graph.call_function(operator.getitem, (draw, 0))]
        results[0].meta["val"] = draw.meta["val"][0]
    # PyTorch 2.11 ignores a dependency on an op with several results, so it is put on one of those.
    result = results[-1]
    if all(isinstance(user.meta.get("val"), torch.SymInt) for user in result.users):
        with graph.inserting_after(result):
            graph.call_function(_READ, (result,)).meta["val"] = None
    return result


def keep_order(graph: torch.fx.Graph) -> None:
    pairs = itertools.pairwise([*filter(_draws, graph.nodes)])
    inductor_private.run_after(graph, {later: _live_result(earlier) for earlier, later in pairs})
