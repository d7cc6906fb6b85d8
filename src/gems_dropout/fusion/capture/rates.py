"""Readies a graph whose inputs hold floats for Inductor, which would compile it anew for each value."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from gems_dropout.compiled import rates
from gems_dropout.compiled.fused_ops import fused_call
from gems_dropout.compiled.unpacking import is_servable
from gems_dropout.fusion.matching.dry_runs import dry_value
from gems_dropout.fusion.matching.operations import example, is_tensor, operation_of
from gems_dropout.ops.dropout import forward_scale
from gems_dropout.runtime.floats import arithmetic_type


def _floats_of(graph: Graph) -> list[Node]:
    """Its float inputs, and the numbers that follow from those alone."""
    floats: list[Node] = []
    for node in graph.nodes:
        is_computed = node.op.startswith("call") and not is_tensor(node) and bool(node.all_input_nodes)
        is_given = node.op == "placeholder" and isinstance(example(node), torch.SymFloat)
        if is_given or (is_computed and all(each in floats for each in node.all_input_nodes)):
            floats.append(node)
    return floats


class _Rewriter:
    def __init__(self) -> None:
        self.tensors: list[Node] = []
        self.numbers: list[Node] = []

    def _computed(self, function: Any, *arguments: Any) -> Node:
        graph = next(each.graph for each in arguments if isinstance(each, Node))
        self.numbers.append(graph.call_function(function, arguments))
        return self.numbers[-1]

    def _on_host(self, number: Node, dtype: torch.dtype = torch.float64) -> Node:
        self.tensors.append(self._computed(rates.on_host, number, dtype))
        return self.tensors[-1]

    def replace_use(self, number: Node, user: Node) -> None:
        """By a tensor where that computes the same, and otherwise by the present value."""
        (name, operands), result = operation_of(user), example(user)
        if user.target is fused_call:
            user.update_kwarg("probability", self._on_host(number))
        elif name == "dropout" and result.numel() and is_servable(result, "dropout"):
            keep = self._computed(operator.sub, 1.0, number)
            scale = self._on_host(self._computed(forward_scale, keep, result.dtype), arithmetic_type(result.dtype))
            user.target, user.args, user.kwargs = rates.dropout, (operands[0], self._on_host(keep), scale), {}
        elif name == "bernoulli":
            arguments = operands[0], self._on_host(number), len(self.tensors)
            user.op, user.target, user.args, user.kwargs = "call_function", rates.bernoulli_, arguments, {}
        elif name in ("add", "mul", "div") and result.dim() and all(map(_is_floating, operands)):
            user.replace_input_with(number, self._on_host(number, arithmetic_type(result.dtype)))
        else:
            value = dry_value(number)
            user.args, user.kwargs = torch.fx.map_arg(
                (user.args, user.kwargs), lambda each: value if each is number else each
            )


def _is_floating(operand: object) -> bool:
    return not is_tensor(operand) or example(operand).is_floating_point()


def pass_floats_as_tensors(graph: Graph) -> tuple[list[Node], list[Node]]:
    """The nodes that the host is to run ahead of the rest, in their order, and those of them that the rest needs."""
    floats, rewriter = _floats_of(graph), _Rewriter()
    for number in floats:
        for user in [each for each in number.users if each not in floats and each not in rewriter.numbers]:
            with graph.inserting_before(user):
                rewriter.replace_use(number, user)
    return sorted([*floats, *rewriter.numbers]), rewriter.tensors
