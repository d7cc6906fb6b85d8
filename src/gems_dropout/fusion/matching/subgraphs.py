"""Cuts nodes out as a graph of their own, and turns a graph into a Python function."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gems_dropout.fusion.matching.switches import SWITCHES
from gems_dropout.fusion.records import GRAPHS_FILE

_PREFIXES = {"torch": "stock", "gems_dropout": "fused"}  # of a package's functions in a listing


def subgraph(nodes: Sequence[Node], inputs: Sequence[Node], results: Any) -> Graph:
    """`results` is a node, or a tuple of nodes."""
    graph, copies = Graph(), {}
    for node in inputs:
        # Dynamo names an input by its whole path from the frame.
        name = re.sub(r"^l_(arguments_0_|keywords_)?|(modules|parameters|buffers)_", "", node.name).strip("_")
        copies[node] = graph.placeholder(name or "input")
        copies[node].target, copies[node].meta = copies[node].name, dict(node.meta)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].type = None
    graph.output(map_arg(results, copies.__getitem__))
    return graph


class Program(NamedTuple):
    run: Callable[..., Any]
    text: str


def _bound(function: Any) -> Callable[..., object]:
    """FX would look PyTorch's up by name on each call, and find what a library has wrapped it in a second time."""
    if not (prefix := _PREFIXES.get(str(getattr(function, "__module__", None)).partition(".")[0])):
        return function
    bound = functools.partial(function)
    vars(bound).update(__name__=function.__name__.lstrip("_"), __module__=prefix)
    return bound


def program_of(graph: Graph) -> Program:
    """Unlike a `GraphModule`, it holds no node and lies in no reference cycle of its own."""
    bound = functools.cache(_bound)
    for node in [each for each in graph.nodes if each.op == "call_function"]:
        node.target = bound(SWITCHES.get(node.target, node.target))
    code, scope = graph.python_code("self"), dict[str, Any]()
    exec(compile(code.src, GRAPHS_FILE, "exec"), code.globals, scope)
    return Program(functools.partial(scope["forward"], None), code.src)
