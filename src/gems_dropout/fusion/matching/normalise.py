"""Rewrites a graph so that a tensor's users are just the nodes that need its values. No result changes."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from gems_dropout.fusion.matching.operations import example, is_opaque, is_tensor, operation_of, spelling
from gems_dropout.runtime.private import dynamo_private

_BY_ANOTHERS_SHAPE = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}


def symbols_of(graph: Graph) -> list[Node]:
    """The inputs from which each size that changes follows."""
    return [each for each in graph.find_nodes(op="placeholder") if isinstance(example(each), torch.SymInt)]


def shape_of(tensor: Node) -> tuple:
    """With a new node for each size that changes."""
    return tuple([dynamo_private.computed(size, symbols_of(tensor.graph)) for size in example(tensor).shape])


def _replace(node: Node, new: Any) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)


def _free_of_tensors(node: Node) -> None:
    """For one that only asks a tensor's size or dtype."""
    graph, name = node.graph, spelling(node)
    value: Any = example(node)
    if isinstance(value, torch.SymInt | torch.Size) and any(map(is_tensor, node.all_input_nodes)):
        node.op, node.kwargs, symbols = "call_function", {}, symbols_of(graph)
        if isinstance(value, torch.Size):
            node.target, node.args = torch.Size, ([dynamo_private.computed(each, symbols) for each in value],)
        else:
            node.target, node.args = operator.pos, (dynamo_private.computed(value, symbols),)
    elif name in _BY_ANOTHERS_SHAPE and len(node.args) == 2:
        node.target, node.args = _BY_ANOTHERS_SHAPE[name], (node.args[0], shape_of(node))
    elif operation_of(node).name == "cast" and any(map(is_tensor, node.args[1:])):
        node.target, node.args, node.kwargs = "to", (node.args[0], value.dtype), {}


def _returns_its_input(node: Node) -> bool:
    name, arguments = operation_of(node)
    return name == "dropout that is off" or (name == "cast" and example(node).dtype == example(arguments[0]).dtype)


def _pass_on_write(node: Node) -> None:
    """After `x.add_(y)`, Dynamo's later nodes still name `x`."""
    written = node.args[0] if node.args else None
    is_in_place = spelling(node).endswith("_") and not spelling(node).endswith("__")
    if is_in_place and isinstance(written, Node) and is_tensor(node) and example(node) is example(written):
        written.replace_all_uses_with(node, lambda user: user > node)


def normalise(graph: Graph) -> None:
    for node in [each for each in graph.nodes if each.op.startswith("call") and not is_opaque(each)]:
        with graph.inserting_before(node):
            _free_of_tensors(node)
        if _returns_its_input(node):
            _replace(node, operation_of(node).arguments[0])
        else:
            _pass_on_write(node)
