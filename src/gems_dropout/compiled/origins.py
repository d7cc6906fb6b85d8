"""Notes which op of the family each call in Dynamo's graph is, since tracing turns most into a bare `bernoulli`."""

import inspect

import torch
import torch.nn.functional as F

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


def note_origins(graph_module: torch.fx.GraphModule) -> None:
    """Tracing hands a node's "custom" notes on to all the nodes that it turns into."""
    for module in graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if node.op == "call_function" and (name := _op_called(node)):
                node.meta["custom"] = node.meta.get("custom", {}) | {_NOTE: name}


def origin_of(node: torch.fx.Node) -> str | None:
    return node.meta.get("custom", {}).get(_NOTE)
