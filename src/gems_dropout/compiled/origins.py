"""Notes which op of the family each call in Dynamo's graph is, since tracing turns most into a bare `bernoulli`."""

import inspect

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from gems_dropout.stock.table import OPS

_NOTE = "gems_dropout op"
_FUNCTIONAL = {
    F.dropout: "dropout",
    **dict.fromkeys([F.dropout1d, F.dropout2d, F.dropout3d], "feature_dropout"),
    F.alpha_dropout: "alpha_dropout",
    F.feature_alpha_dropout: "feature_alpha_dropout",
}


def _op_called(node: torch.fx.Node) -> str | None:
    function: object = getattr(node.target, "overloadpacket", node.target)
    if function in _FUNCTIONAL:
        is_inplace = inspect.signature(function).bind(*node.args, **node.kwargs).arguments.get("inplace")
        return _FUNCTIONAL[function] + "_" * bool(is_inplace)
    name = getattr(function, "__name__", "")
    return name if name in OPS and function in (getattr(torch, name, None), getattr(torch.ops.aten, name)) else None


def graph_modules(outermost: GraphModule) -> list[GraphModule]:
    """With those of its higher-order ops."""
    return [each for each in outermost.modules() if isinstance(each, GraphModule)]


def note_origins(graph_module: GraphModule) -> None:
    """Tracing hands a node's "custom" notes on to all the nodes that it turns into."""
    for module in graph_modules(graph_module):
        for node in module.graph.nodes:
            if node.op == "call_function" and (name := _op_called(node)):
                node.meta["custom"] = node.meta.get("custom", {}) | {_NOTE: name}


def origin_of(node: torch.fx.Node) -> str | None:
    return node.meta.get("custom", {}).get(_NOTE)
