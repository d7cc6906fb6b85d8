"""A pattern, a place where its formula fits, and what the graph proves about that place."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from gems_dropout.fusion.matching.effects import effects_of, live_users, memory_of
from gems_dropout.fusion.matching.formulas import Found, Term
from gems_dropout.fusion.matching.operations import example, operation_of
from gems_dropout.runtime.checkpoints import copy_to_save


class Match:
    """Each name of the formula is an attribute, which is None if this way of matching has no such part."""

    def __init__(self, found: Found) -> None:
        self._names, self._operands = found.names, found.operands
        self.root, self.nodes = found.nodes[0], sorted(set(found.nodes))
        given = [each for node in self.nodes for each in node.all_input_nodes if each not in self.nodes]
        self.inputs = [*dict.fromkeys(given)]
        # Those beside the root that the rest of the graph needs.
        self.exposed = [each for each in self.nodes[:-1] if any(user not in self.nodes for user in live_users(each))]
        draws = [each for each in self.nodes if effects_of(each).draws_on]
        self.draw = draws[0] if draws else self.nodes[0]
        self.place = max(self.draw, *self.inputs)  # after which the fused call goes
        self.autocast = effects_of(self.root).autocast
        self.is_compiled = False  # Nothing then writes a tensor, and the compiler decides what is saved.

    def __getattr__(self, name: str) -> Any:
        return self._names.get(name)

    def _owns(self, operand: Node) -> bool:
        is_used_once = self._operands.count(operand) == 1 and all(each in self.nodes for each in live_users(operand))
        return is_used_once and operand.op != "placeholder" and effects_of(operand).is_new

    def _hides_a_write(self) -> bool:
        """The fused call writes nothing, so nobody else may see what these nodes write."""
        seen = memory_of([each for each in self.inputs if not self._owns(each)])
        writers = [each for each in self.nodes if effects_of(each).writes]
        return any(
            effects_of(node).writes & (seen | memory_of([each for each in self.exposed if each < node]))
            for node in writers
        )

    def is_sound(self) -> bool:
        """Whether one call at its place gives what its nodes give in their turns."""
        if any(each in self.nodes for each in self._operands) or self._hides_a_write():
            return False
        memory, node = memory_of([*self.nodes, *self.inputs]), self.nodes[0]
        while (node := node.next) is not self.root.next:
            effects = effects_of(node)
            draws_between = effects.draws_on and self.draw < node <= self.place
            if node not in self.nodes and (effects.is_barrier or effects.writes & memory or draws_between):
                return False
        return all(user in self.nodes or user > self.place for each in self.exposed for user in each.users)

    def is_private(self, node: Node) -> bool:
        """Whether nothing can write this tensor after the fused call, which may then save it."""
        effects, own = effects_of(node), {effects_of(each).position for each in self.nodes}
        is_written = any(at > effects.position for each in effects.memory for at in each.writers - own)
        return self.is_compiled or not (is_written or any(each.is_shared for each in effects.memory))

    def needs_copy(self, node: Node) -> bool:
        """For a tensor that the fused call saves, and stock does not."""
        return example(self.root).requires_grad and not self.is_private(node)

    def kept(self, node: Node, *, unless: bool = False) -> Node:
        """That tensor, or a copy if it `needs_copy`. Matches share one where they can."""
        if unless or not self.needs_copy(node):
            return node
        is_constant = not any(each.writers for each in effects_of(node).memory)
        copies = node.meta.setdefault("copies", {}) if is_constant else {}
        key = node.graph, effects_of(self.root).switches_before
        if key not in copies:
            copies[key] = self.call(copy_to_save, node)
        elif copies[key] > self.place:
            self.place.append(copies[key])
        return copies[key]

    def call(self, function: Callable[..., object], *arguments: Any) -> Node:
        """A new node, ahead of the fused call."""
        return self.root.graph.call_function(function, arguments)

    def goes_only_into_a_linear(self, node: Node) -> bool:
        """As its input, and under the same autocast."""
        users = [each for each in live_users(node) if each not in self.nodes]
        if len(users) != 1 or effects_of(users[0]).switches_before != effects_of(node).switches_before:
            return False
        name, arguments = operation_of(users[0])
        return name == "linear" and node not in arguments[1:]


class Replacement(NamedTuple):
    """`run(**operands)` gives the root's value, a tuple of that and the exposed nodes' values, or `Declined`."""

    run: Callable[..., object]
    operands: Mapping[str, Any]
    may_decline: bool = True
    takes_fakes: bool = True  # It does nothing but PyTorch's ops ahead of its one planned call.


class Pattern(NamedTuple):
    name: str
    term: Term
    # It may give None, or raise `Declined` with a reason for the report.
    replacement: Callable[[Match], Replacement | None]
    may_expose: bool = False
