"""Runs a graph on fake tensors of fixed sizes, to see the aten ops that each node comes down to."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from gems_dropout.fusion.matching.operations import example, is_opaque
from gems_dropout.fusion.matching.switches import SWITCHES, undone
from gems_dropout.runtime.floats import autocast_type
from gems_dropout.runtime.private import dynamo_private, inductor_private, torch_private

Hint = Callable[[Any], Any]  # gives a plain number for a symbolic one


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


@dataclasses.dataclass(eq=False)
class _Saved:
    storage: torch.UntypedStorage


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(value, lambda each: found.append(each) if isinstance(each, Tensor) else None)
    return found


def _fake(value: Any, hint: Hint = dynamo_private.hint) -> Any:
    """None for what only opaque nodes can use."""
    if not inductor_private.is_plain_value(value):
        return None
    if not isinstance(value, Tensor):
        return hint(value)
    shape, strides = ([*map(hint, each)] for each in (value.shape, value.stride()))
    fake = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return fake.requires_grad_(value.requires_grad)


def _call(node: Node, arguments: Any, keywords: Any) -> object:
    target: Any = node.target
    if is_opaque(node) or (target == "item" and example(node) is not None):  # A float comes in as a tensor.
        return map_aggregate(example(node), _fake)
    if node.op == "call_method":
        return getattr(arguments[0], target)(*arguments[1:], **keywords)
    return SWITCHES.get(target, target)(*arguments, **keywords)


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
        for node in [each for each in graph.nodes if each.op not in ("placeholder", "output")]:
            arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = None if node.target is dynamo_private.SET_GRAD_ENABLED else _call(node, arguments, keywords)
            yield Step(node, tensors_in((arguments, keywords)), values[node], [*ops], autocast_type(probe))
            ops.clear()

    with dynamo_private.fake_mode(), torch.no_grad(), undone():
        probe = torch.empty(0, dtype=torch.float32, device="cpu")
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            values[node] = change(node, _fake(value)) if change else _fake(value)
        given = [Step(node, [], value, []) for node, value in values.items()]
        with torch_private.dispatch_mode(note):
            return [*given, *steps()]


def evaluated(node: Node, size: Hint, number: Hint) -> Any:
    """In a fake mode. The matcher may have added the node."""
    if (known := example(node)) is None:
        return _call(node, *map_arg((node.args, node.kwargs), lambda each: evaluated(each, size, number)))
    return map_aggregate(known, lambda each: _fake(each, size) if isinstance(each, Tensor) else number(each))


def dry_value(value: Any) -> Any:
    """A fake tensor, or a number to which the graph is then pinned."""
    if not isinstance(value, Node):
        return value
    hint = dynamo_private.hint
    with dynamo_private.fake_mode(), torch.enable_grad():
        result = evaluated(value, hint, hint)
        return result if isinstance(result, Tensor) else evaluated(value, hint, dynamo_private.pinned)


def saved_by_stock(graph: Graph) -> set[Node]:
    """The inputs and outputs whose memory the graph's outputs hold for backward."""
    saved = weakref.WeakSet[_Saved]()

    def pack(tensor: Tensor) -> _Saved:
        saved.add(held := _Saved(tensor.untyped_storage()))
        return held

    values: dict[Node, Any] = {}
    with dynamo_private.fake_mode(), dynamo_private.hooks_while_tracing(pack), undone():
        for node in [each for each in graph.nodes if each.op != "output"]:
            given = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _fake(example(node)) if node.op == "placeholder" else _call(node, *given)
    ends = {each: values[each] for each in (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)}
    values.clear()
    del given
    storages = {torch_private.storage_id(each.storage) for each in saved}
    tensors = {node: each for node, each in ends.items() if isinstance(each, Tensor)}
    return {node for node, each in tensors.items() if torch_private.storage_id(each.untyped_storage()) in storages}
