"""Makes a TorchScript method drop in eval. Its graph is copied, so the module and other threads see no change."""

from collections.abc import Iterator
from typing import Any

import torch

from gems_dropout.models.dropping_modules import Role, means_dropout, role_of_name
from gems_dropout.models.flag_reads import DOES_MORE, Purpose, any_of
from gems_dropout.runtime.private import torch_private

_RATES = ("p", "dropout", "dropout_p")


def _nodes_in(block: Any) -> Iterator[torch.Node]:
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _rate_and_flag(node: torch.Node) -> tuple[int | None, int | None]:
    """Their places among the inputs of an op that drops. Attention has no flag."""
    names = torch_private.scripted_argument_names(node)
    rate = next((at for at, name in enumerate(names) if name in _RATES), None)
    if rate is None or not ("train" in names or names[rate] == "dropout_p"):
        return None, None
    return rate, names.index("train") if "train" in names else None


def _own_purpose(node: torch.Node) -> Purpose:
    if DOES_MORE.search(node.kind().partition("::")[2]) or node.kind() == "prim::SetAttr":
        return Purpose.OTHER
    return Purpose.NONE if _rate_and_flag(node)[0] is None else Purpose.DROPOUT


def _purpose(value: torch.Value) -> Purpose:
    """Follows a flag through the numbers that are computed from it."""
    purpose = Purpose.NONE
    for node in [use.user for use in value.uses()]:
        found = any_of(map(_own_purpose, [node, *[each for block in node.blocks() for each in _nodes_in(block)]]))
        numbers = [each for each in node.outputs() if str(each.type()) in ("bool", "int", "float")]
        purpose |= (found | any_of(map(_purpose, numbers))) or Purpose.UNKNOWN
    return purpose


class DroppingMethod:
    """It runs on the method's own module, and so shares its weights and state."""

    def __init__(self, method: Any) -> None:
        self._method, graph = method, method.inlined_graph
        with graph.insert_point_guard(next(graph.nodes(), graph.return_node())):
            true = graph.insertConstant(True)
        self.drops = False
        for node in _nodes_in(graph):
            rate, flag = _rate_and_flag(node)
            self.drops |= rate is not None and node.inputsAt(rate).toIValue() != 0
            if flag is not None:
                node.replaceInput(flag, true)
            elif node.kind() == "prim::GetAttr" and node.s("name") == "training":
                role = role_of_name(str(node.input().type()).rpartition(".")[2])
                if means_dropout(role, purpose := _purpose(node.output())):
                    self.drops |= role is Role.DROPS and purpose is not Purpose.DROPOUT
                    node.output().replaceAllUsesWith(true)
        self.function = torch_private.function_from_graph(method.name, graph)

    def arguments_for(self, arguments: tuple, keywords: dict[str, object]) -> list | None:
        """The function has no names or defaults. None for a call that does not fit the method."""
        rest = self._method.schema.arguments[1 + len(arguments) :]
        given = {each.name: each.default_value for each in rest if each.has_default_value()} | keywords
        if given.keys() != {each.name for each in rest}:
            return None
        return [self._method.owner, *arguments, *[given[each.name] for each in rest]]
