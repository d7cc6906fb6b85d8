"""Runs a graph on fake tensors of fixed sizes, to see the aten ops that each node comes down to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from gems_dropout.fusion.matching.switches import SWITCHES, undone_on_error
from gems_dropout.runtime.floats import autocast_type
from gems_dropout.runtime.private import dynamo_private, torch_private


class AtenOp(NamedTuple):
    overload: Any
    arguments: dict[str, Any]  # by name, with the defaults
    results: list[Tensor]

    @property
    def name(self) -> str:
        return self.overload.overloadpacket.__name__

    @property
    def written(self) -> list[Tensor]:
        names = torch_private.written_arguments(self.overload)
        if "batch_norm" in self.name and self.arguments.get("training"):  # Its schema does not say so.
            names += ["running_mean", "running_var"]
        return tensors_in([self.arguments.get(name) for name in names])

    @property
    def draws(self) -> bool:
        """Another library's op may."""
        is_seeded = torch.Tag.nondeterministic_seeded in self.overload.tags and self.arguments.get("dropout_p") != 0
        return is_seeded or self.overload.namespace not in ("aten", "prim", "prims")


class Step(NamedTuple):
    node: Node
    operands: list[Tensor]
    result: Any
    ops: list[AtenOp]
    autocast: torch.dtype | None = None  # of a matmul of fp32 here


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(value, lambda each: found.append(each) if isinstance(each, Tensor) else None)
    return found


def _fake(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return dynamo_private.hint(value)
    shape, strides = ([*map(dynamo_private.hint, each)] for each in (value.shape, value.stride()))
    fake = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad)


def _call(node: Node, arguments: Any, keywords: Any) -> object:
    target: Any = node.target
    if node.op == "call_method":
        return getattr(arguments[0], target)(*arguments[1:], **keywords)
    return None if target is dynamo_private.SET_GRAD_ENABLED else SWITCHES.get(target, target)(*arguments, **keywords)


def dry_run(graph: Graph, inputs: Sequence[object], *, change: Callable[[Node, Any], Any] | None = None) -> list[Step]:
    """Of real or fake inputs. `change(placeholder, fake)` gives what is taken in that one's place."""
    values: dict[Node, Any] = {}
    ops: list[AtenOp] = []

    def note(overload: Any, /, *arguments: object, **keywords: object) -> object:
        result = overload(*arguments, **keywords)
        if overload.namespace != "prim":
            named = torch_private.named_arguments(overload, arguments, keywords)
            ops.append(AtenOp(overload, named, tensors_in(result)))
        return result

    def steps() -> Iterator[Step]:
        for node in [each for each in graph.nodes if each.op.startswith("call")]:
            arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node], autocast = _call(node, arguments, keywords), autocast_type(probe)
            yield Step(node, tensors_in((arguments, keywords)), values[node], [*ops], autocast)
            ops.clear()

    with dynamo_private.fake_mode(), torch.no_grad(), undone_on_error():
        probe = torch.empty(0, dtype=torch.float32, device="cpu")
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            values[node] = change(node, _fake(value)) if change else _fake(value)
        given = [Step(node, [], value, []) for node, value in values.items()]
        with torch_private.dispatch_mode(note):
            return [*given, *steps()]
