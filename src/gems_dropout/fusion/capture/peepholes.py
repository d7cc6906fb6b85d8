"""Spares a graph that runs eagerly some passes over memory around its fused calls."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from gems_dropout.fusion.matching.effects import effects_of
from gems_dropout.fusion.matching.operations import example, is_tensor, operation_of
from gems_dropout.runtime.private.dynamo_private import hint
from gems_dropout.runtime.private.torch_private import applier


def _see_one_value(tensor: Node, users: list[Node]) -> bool:
    """And there are several of them, in one mode."""
    is_written = any(each.writers for each in effects_of(tensor).memory)
    return len(users) > 1 and not is_written and len({effects_of(each).switches_before for each in users}) == 1


def _unbind_if_unpacked(tensor: Node) -> None:
    """Dynamo spells `q, k, v = tensor` as three selects, each of whose gradients would be a whole tensor."""
    users = sorted(tensor.users)
    indices = {each.args[1] for each in users if each.target is operator.getitem and type(each.args[1]) is int}
    is_shared = any(each.is_shared for each in effects_of(tensor).memory)  # Nobody may write what `unbind` gives.
    if _see_one_value(tensor, users) and not is_shared and len(indices) == len(users) == hint(example(tensor).shape[0]):
        with tensor.graph.inserting_before(users[0]):
            parts = tensor.graph.call_method("unbind", (tensor,))
        tensor.replace_all_uses_with(parts, users.__contains__)


class _SharedCast(torch.autograd.Function):
    """Each user gets an alias of its own, so that their gradients are still summed in fp32."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        cast = input.to(dtype)
        return tuple([cast.detach() for _ in range(count)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        total = None
        for grad in [each for each in grads if each is not None]:
            total = grad.float() if total is None else total.add_(grad)
        return total, None, None


_apply = applier(_SharedCast)


def shared_cast(input: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    return _apply(input, dtype, count)


def _cast_once(tensor: Node) -> None:
    """Autocast would cast and save it for each Linear, as for those of the queries, the keys and the values."""
    linears = [each for each in sorted(tensor.users) if operation_of(each).name == "linear"]
    users = [each for each in linears if each.args[:1] == (tensor,) and example(each).dtype != torch.float32]
    if example(tensor).dtype == torch.float32 and _see_one_value(tensor, users) and effects_of(users[0]).autocast:
        with tensor.graph.inserting_before(users[0]):
            casts = tensor.graph.call_function(shared_cast, (tensor, example(users[0]).dtype, len(users)))
            for at, user in enumerate(users):
                user.update_arg(0, tensor.graph.call_function(operator.getitem, (casts, at)))


def apply_peepholes(graph: Graph, *, may_round: bool) -> None:
    for tensor in [*filter(is_tensor, graph.nodes)]:
        _unbind_if_unpacked(tensor)
        if may_round:
            _cast_once(tensor)
