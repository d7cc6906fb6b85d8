"""Opens `multi_head_attention_forward`, of which the user's Dynamo makes one node."""

import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from gems_dropout.fusion.matching.dry_runs import tensors_in
from gems_dropout.fusion.matching.normalise import symbols_of
from gems_dropout.fusion.matching.operations import example, is_opaque
from gems_dropout.fusion.matching.switches import switched_as_at
from gems_dropout.runtime.private import dynamo_private

_INHERITED = ("nn_module_stack", "stack_trace")


class _Tracer(torch.overrides.TorchFunctionMode):
    """Adds a node for each call that gives tensors."""

    def __init__(self, opened: Node) -> None:
        super().__init__()
        self._opened, self._nodes = opened, {id(example(each)): each for each in opened.all_input_nodes}

    def operand(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.SymFloat) and id(value) in self._nodes:
            return self._nodes[id(value)]
        if isinstance(value, torch.SymInt):
            return dynamo_private.computed(value, symbols_of(self._opened.graph))
        return dynamo_private.pinned(value)

    def _note(self, node: Node, value: Any) -> None:
        node.meta = {"example_value": value, **{name: self._opened.meta.get(name) for name in _INHERITED}}
        self._nodes[id(value)] = node
        for at, each in enumerate(value if isinstance(value, tuple | list) else ()):
            self._note(node.graph.call_function(operator.getitem, (node, at)), each)

    def __torch_function__(self, function: Any, types: object, arguments: tuple = (), keywords: Any = None) -> Any:
        result, graph = function(*arguments, **(keywords or {})), self._opened.graph
        if tensors_in(result):
            given: Any = map_aggregate((arguments, keywords or {}), self.operand)
            is_a_method = getattr(torch.Tensor, function.__name__, None) is function
            call = graph.call_method if is_a_method else graph.call_function
            self._note(call(function.__name__ if is_a_method else function, *given), result)
        return result


def _open(node: Node) -> None:
    function: Any = node.target
    scope = function.__globals__ | {"has_torch_function": lambda tensors: False}  # Else the mode would get it whole.
    opened = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    arguments, keywords = map_arg((node.args, node.kwargs), example)
    mode = dynamo_private.example_mode(example(node)[0])
    with mode, switched_as_at(node), node.graph.inserting_before(node), _Tracer(node) as tracer:
        results = [*map(tracer.operand, opened(*arguments, **keywords))]
    for item in [*node.users]:
        results[item.args[1]].meta |= item.meta  # type: ignore[index]
        item.replace_all_uses_with(results[item.args[1]])  # type: ignore[index]
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def open_attention_layers(graph: Graph) -> None:
    for node in [each for each in graph.nodes if each.target is F.multi_head_attention_forward and not is_opaque(each)]:
        _open(node)
