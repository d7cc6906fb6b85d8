"""What each node draws and writes, and who else can reach the memory of its result."""

import dataclasses
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from gems_dropout.fusion.matching.dry_runs import Step, dry_run, tensors_in
from gems_dropout.fusion.matching.operations import example, is_opaque, spelling
from gems_dropout.fusion.matching.switches import SWITCHES
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.dynamo_private import CHECKS, LOG_API_USAGE
from gems_dropout.runtime.private.torch_private import storage_id

# Whether these copy depends on strides, and a fake tensor's are not always right.
_MAY_NOT_COPY = frozenset({"reshape", "contiguous", "flatten", "ravel", "to"})
_HARMLESS = (LOG_API_USAGE, *CHECKS)
_MATMULS = frozenset({"mm", "bmm", "addmm", "baddbmm"})


@dataclasses.dataclass(eq=False)
class Memory:
    """A storage. All inputs count as one, since any two may overlap."""

    is_shared: bool = False  # with the program, as that of an input or an output is
    writers: set[int] = dataclasses.field(default_factory=set)  # their positions


@dataclasses.dataclass(frozen=True)
class Effects:
    position: int = -1  # in the graph as it was captured
    memory: frozenset[Memory] = frozenset()  # in which its result may lie
    is_new: bool = False  # No earlier tensor lies there.
    writes: frozenset[Memory] = frozenset()
    draws_on: frozenset[torch.device] = frozenset()
    is_switch: bool = False
    is_barrier: bool = False  # No match reaches across it.
    switches_before: int = 0
    autocast: torch.dtype | None = None
    is_dead: bool = False  # Nothing comes of it.


def effects_of(node: Node) -> Effects:
    """A node that the matcher has added has none."""
    return node.meta.get("effects") or Effects()


def memory_of(nodes: Iterable[Node]) -> set[Memory]:
    return {memory for each in nodes for memory in effects_of(each).memory}


class _Storages:
    def __init__(self, inputs: Iterable[torch.Tensor]) -> None:
        given = frozenset([Memory(is_shared=True)])
        self._memory = {storage_id(each.untyped_storage()): given for each in inputs}

    def memory_of(self, tensors: Iterable[torch.Tensor]) -> frozenset[Memory]:
        """Without what one node uses within itself."""
        return frozenset().union(*[self._memory.get(storage_id(each.untyped_storage()), ()) for each in tensors])

    def add_results(self, step: Step) -> bool:
        """Whether all are in new memory."""
        results, first = tensors_in(step.result), step.operands[:1]
        is_known = not is_opaque(step.node)
        may_not_copy = is_known and spelling(step.node) in _MAY_NOT_COPY and step.result.dtype == first[0].dtype
        is_new = is_known and not (may_not_copy or self.memory_of(results))
        for each in results:
            memory = frozenset([Memory(), *self.memory_of(first if may_not_copy else ())])
            self._memory.setdefault(storage_id(each.untyped_storage()), memory)
        return is_new


def check_effects_are_known(node: Node) -> None:
    """One without a value is there for an effect."""
    name, has_value = getattr(node.target, "__name__", node.target), example(node) is not None
    is_aten = getattr(node.target, "namespace", None) == "aten"
    is_harmless = is_aten or node.target in _HARMLESS or name in ("setitem", "__setitem__")
    if node.op.startswith("call") and not (has_value or is_harmless or node.target in SWITCHES):
        raise Declined(f"its graph has {name}, whose effects are not known")


def _check(step: Step) -> None:
    reshapes = any(torch.Tag.inplace_view in op.overload.tags for op in step.ops)
    if reshapes and (step.result is None or any(step.result is each for each in step.operands)):
        raise Declined("it changes a tensor's shape or storage in place")
    # Stock raises for these, but not always on fake tensors.
    if any(op.name in _MATMULS and len({each.dtype for each in tensors_in(op.arguments)}) > 1 for op in step.ops):
        raise Declined("it multiplies matrices of different dtypes")


def note_effects(graph: Graph) -> None:
    steps = dry_run(graph, [example(each) for each in graph.find_nodes(op="placeholder")])
    storages = _Storages(tensors_in([each.result for each in steps if each.node.op == "placeholder"]))
    switches, has_unknown_aliases = 0, any(is_opaque(each.node) for each in steps)
    for position, step in enumerate(steps):
        _check(step)
        is_new, is_switch = storages.add_results(step), step.node.target in SWITCHES
        writes = storages.memory_of(each for op in step.ops for each in op.written)
        drawing = [op for op in step.ops if op.draws]
        step.node.meta["effects"] = Effects(
            position=position,
            memory=storages.memory_of(tensors_in(step.result)),
            is_new=is_new,
            writes=writes,
            draws_on=frozenset(each.device for op in drawing for each in tensors_in((op.arguments, op.results))),
            is_switch=is_switch,
            is_barrier=is_switch or is_opaque(step.node) or bool(has_unknown_aliases and writes),
            switches_before=switches,
            autocast=step.autocast,
        )
        switches += is_switch
        for memory in writes:
            memory.writers.add(position)
    for memory in memory_of(graph.output_node().all_input_nodes):
        memory.is_shared = True
    for node in [each.node for each in reversed(steps)]:
        effects = effects_of(node)
        is_pure = not (effects.writes or effects.draws_on or effects.is_barrier)
        is_dead = is_pure and all(effects_of(each).is_dead for each in node.users)
        node.meta["effects"] = dataclasses.replace(effects, is_dead=is_dead)


def live_users(node: Node) -> list[Node]:
    return [each for each in node.users if not effects_of(each).is_dead]
