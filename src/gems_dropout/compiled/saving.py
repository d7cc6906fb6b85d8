"""Keeps a compiled backward from reading a tensor that stock lets the program write by then."""

from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from gems_dropout.runtime.private import inductor_private, torch_private


def _storage_of(value: object) -> int | None:
    tensor = value.meta.get("val") if isinstance(value, Node) else None
    return torch_private.storage_id(tensor.untyped_storage()) if isinstance(tensor, torch.Tensor) else None


class Writable(NamedTuple):
    """For each of a graph's inputs and outputs, whether stock would leave it unsaved."""

    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]

    def save_copies(self, graph: Graph) -> None:
        """A pass over each partitioned graph."""
        if not inductor_private.is_forward(graph):
            return
        output = graph.output_node()
        results: list = [*output.args[0]]  # type: ignore[misc]
        pairs = [
            *zip(graph.find_nodes(op="placeholder"), self.inputs, strict=True),
            *zip(results, self.outputs, strict=False),
        ]
        writable = {_storage_of(each) for each, is_writable in pairs if is_writable} - {None}
        for at in range(len(self.outputs), len(results)):
            if _storage_of(results[at]) in writable:
                results[at] = inductor_private.add_node(output, torch.ops.aten.clone.default, (results[at],), {})
        output.args = (tuple(results),)
