"""Lets a program do to what a compiled block saves whatever stock would let it."""

import contextlib
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.plan import Ints
from gems_dropout.runtime.private import inductor_private, torch_private
from gems_dropout.tiling.strides import unshared


def _storage_of(value: object) -> int | None:
    tensor = value.meta.get("val") if isinstance(value, Node) else None
    return torch_private.storage_id(tensor.untyped_storage()) if isinstance(tensor, torch.Tensor) else None


class Writable(NamedTuple):
    """For each of a graph's inputs and outputs, whether stock would leave it unsaved."""

    inputs: tuple[bool, ...]
    outputs: tuple[bool, ...]

    def save_copies(self, graph: Graph) -> None:
        """A pass over each partitioned graph, after which backward reads none of those."""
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


def _with_strides(tensor: torch.Tensor, strides: Ints) -> torch.Tensor:
    if tensor.stride() == strides:
        return tensor
    new, shape = tensor.new_empty_strided(tensor.shape, strides), unshared(tensor.shape, strides)
    new.as_strided(shape, strides).copy_(tensor.as_strided(shape, tensor.stride()))
    return new


def keeping_strides() -> contextlib.AbstractContextManager:
    """Saved-tensor hooks, as for offloading, may give a tensor back in another layout, which compiled code refuses."""
    if not (hooks := torch_private.saved_tensor_hooks()) or in_checkpoint():
        return contextlib.nullcontext()
    pack, unpack = hooks
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (pack(tensor), tensor.stride()), lambda packed: _with_strides(unpack(packed[0]), packed[1])
    )
