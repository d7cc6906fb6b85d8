"""The strides that eager PyTorch gives each tensor of Dynamo's graph.

Dynamo's fake tensors have them wrong after a few ops on inputs that are not row-major, such as a batch norm of a
transposed tensor. Which ops those are varies by device and release, so each call on such an input is tried on zeros.
"""

import contextlib
import dataclasses
import functools

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from gems_dropout.runtime.plan import Ints
from gems_dropout.runtime.private import inductor_private, torch_private
from gems_dropout.runtime.replayers.callers import as_stock
from gems_dropout.tiling.strides import extent, is_dense

_PURE_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")


@dataclasses.dataclass(frozen=True)
class Likeness:
    dtype: torch.dtype
    device: torch.device
    shape: Ints
    strides: Ints
    requires_grad: bool  # `matmul` chooses its layout by it.

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Likeness":
        shape, strides = (tuple(map(inductor_private.typical_size, each)) for each in (tensor.shape, tensor.stride()))
        return cls(tensor.dtype, tensor.device, shape, strides, tensor.requires_grad)

    def zeros(self) -> torch.Tensor:
        memory = torch.zeros(extent(self.shape, self.strides), dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides).requires_grad_(self.requires_grad)


def _is_in_doubt(node: Node, inputs: list[Likeness], results: list[Likeness], is_after_correction: bool) -> bool:
    """Zeros may be bad indices or chances, which stops a GPU. Attention's layout depends on the graph's settings."""
    is_pure = node.op == "call_method" or getattr(node.target, "__module__", None) in _PURE_MODULES
    has_indices = any(each.dtype in (torch.int32, torch.int64) for each in inputs + results)
    is_row_major = all(is_dense(each.shape, each.strides, range(len(each.shape))) for each in inputs)
    is_safe = is_pure and not has_indices and "attention" not in str(node.target)
    return is_safe and (is_after_correction or not is_row_major)


def _real(node: Node, likenesses: list[Likeness]) -> Argument:
    value = inductor_private.traced_value(node)
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return inductor_private.typical_size(value)
    first, *others = (each.zeros() for each in likenesses)
    return first if isinstance(value, torch.Tensor) else (first, *others)


def _tried(node: Node, known: dict[Node, list[Likeness]]) -> list[Likeness]:
    """Dynamo puts the generators back when it has compiled."""
    arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), lambda each: _real(each, known[each]))
    function = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
    result = as_stock(functools.partial(function, *arguments, **keywords))
    pairs = zip(known[node], [result] if isinstance(result, torch.Tensor) else result, strict=True)
    return [
        dataclasses.replace(like, strides=each.stride()) if each.shape == like.shape else like for like, each in pairs
    ]


def eager_likenesses(module: GraphModule) -> dict[Node, list[Likeness]]:
    """Those of each node's results. Dynamo's stand where a call needs the graph's autocast, or too much memory."""
    known: dict[Node, list[Likeness]] = {}
    corrected: set[Node] = set()
    for node in module.graph.nodes:
        traced = known[node] = list(map(Likeness.of, inductor_private.plain_results(node)))
        inputs = [each for input in node.all_input_nodes for each in known[input]]
        if traced and _is_in_doubt(node, inputs, traced, not corrected.isdisjoint(node.all_input_nodes)):
            with contextlib.suppress(Exception), torch.no_grad(), torch_private.modes_suspended():
                known[node] = _tried(node, known)
        if known[node] != traced:
            corrected.add(node)
    return known
