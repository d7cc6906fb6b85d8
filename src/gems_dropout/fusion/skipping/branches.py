"""Stochastic depth together with its branch: the nodes that make the dropped tensor, and nothing else."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import Node

from gems_dropout.fusion.matching.effects import effects_of, live_users, memory_of
from gems_dropout.fusion.matching.formulas import Found, Term, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example, is_tensor, operation_of
from gems_dropout.fusion.matching.subgraphs import subgraph
from gems_dropout.fusion.patterns import drop_path
from gems_dropout.fusion.skipping.proofs import Branch, Compiler
from gems_dropout.fusion.skipping.skipper import Skipper, computes_all
from gems_dropout.runtime.declining import Declined


def _branch_of(found: Found) -> list[Node]:
    """In the graph's order."""
    input, branch, node = found.names["input"], list[Node](), found.nodes[0]
    stops, inside = (found.names["residual"], found.names.get("scale")), set(found.nodes)
    while isinstance(input, Node) and (node := node.prev).op.startswith("call"):
        read = memory_of([operand for each in (input, *branch) for operand in (each, *each.all_input_nodes)])
        is_needed = node is input or any(each in branch for each in node.users) or effects_of(node).writes & read
        if is_needed and node not in (*stops, *found.nodes) and all(each in inside for each in live_users(node)):
            branch.append(node)
            inside.add(node)
    return branch[::-1]


class _WithBranch(Term):
    def __init__(self, term: Term) -> None:
        self._term = term

    def matches(self, value: Any, found: Found) -> Iterator[Found]:
        for each in self._term.matches(value, found):
            branch = _branch_of(each)
            operands = tuple([operand for operand in each.operands if operand not in branch])
            if not any(effects_of(node).draws_on for node in branch):
                yield Found({**each.names, "branch": branch}, (*each.nodes, *branch), operands)
            yield each  # to say why it does not skip


def _comes_from_the_batch(node: Node, known: dict[Node, bool]) -> bool:
    """And not from the module's parameters and buffers alone."""
    if node not in known:
        for each in node.graph.nodes:
            is_given = each.op == "placeholder" and is_tensor(each) and not each.meta.get("is_state")
            known[each] = is_given or any(known[input] for input in each.all_input_nodes)
    return known[node]


def _branch(match: Match, compiler: Compiler | None) -> tuple[Branch, list[Node]]:
    """And its inputs."""
    nodes: list[Node] = match.branch
    if nodes is None:
        raise Declined("its branch draws random numbers, writes a buffer or switches a mode")
    if all(operation_of(each).name == "mul" for each in nodes):
        raise Declined("what it drops is needed elsewhere too")
    inputs = [*dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in nodes)]
    if any(effects_of(node).writes & effects_of(each).memory for node in nodes for each in inputs):
        raise Declined("its branch changes a tensor that it did not make")
    known: dict[Node, bool] = {}
    may_have_samples = [is_tensor(each) and _comes_from_the_batch(each, known) for each in inputs]
    return Branch(subgraph(nodes, inputs, match.input), may_have_samples, compiler), inputs


def _replacement(new_compiler: Callable[[], Compiler] | None, match: Match) -> Replacement | None:
    if not drop_path.drawn(match):
        return None
    try:
        branch, inputs = _branch(match, new_compiler() if new_compiler else None)
        branch.check([*map(example, inputs)], example(match.residual))
    except Declined as declined:
        raise computes_all(declined.reason) from None
    operands = drop_path.operands_of(match, match.root) or {}
    del operands["input"]
    skipper = Skipper(branch, example(match.product).dtype)
    return Replacement(skipper.branch_on_kept_samples, {"inputs": inputs, **operands}, takes_fakes=False)


def patterns(new_compiler: Callable[[], Compiler] | None) -> list[Pattern]:
    term = _WithBranch(term_of(drop_path.formula))
    return [Pattern(drop_path.NAME, term, functools.partial(_replacement, new_compiler))]
