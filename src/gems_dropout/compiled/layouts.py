"""Keeps a graph's tensors where eager PyTorch has them, since a mask depends on its tensor's layout and alignment.

Inductor's decompositions, such as that of `cat`, do not keep them.
"""

from collections.abc import Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from gems_dropout.compiled.draws import library
from gems_dropout.compiled.eager_strides import Likeness, eager_likenesses
from gems_dropout.compiled.origins import graph_modules, origin_of
from gems_dropout.runtime.plan import ALIGNMENT
from gems_dropout.runtime.private import inductor_private, torch_private
from gems_dropout.stock.table import OPS
from gems_dropout.tiling.strides import is_dense, memory_order

_NOTE = "gems_dropout order"


def _plain_offset(tensor: torch.Tensor) -> int:
    """The least storage offset that gives the tensor's alignment."""
    offset, widest = tensor.storage_offset(), ALIGNMENT // tensor.element_size()
    return next((step for step in (1, 2, 4, 8) if step < widest and offset % (2 * step) != 0), 0)


def _keep_alignment(placeholder: Node, offset: int) -> None:
    words = "keeps its alignment, on which gems_dropout's mask depends"
    inductor_private.guard_input(placeholder, lambda tensor: _plain_offset(tensor) == offset, words)


def _is_laid_out(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    like, offset = Likeness.of(tensor), tensor.storage_offset()
    return 0 in like.shape or (type(offset) is int and offset == 0 and is_dense(like.shape, like.strides, tuple(order)))


def _laid_out(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """It runs while the graph is traced, and where the layout is right already it leaves nothing there."""
    if _is_laid_out(tensor, order):
        return tensor
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype, device=tensor.device).copy_(tensor)


library.define("laid_out(Tensor(a) tensor, int[] order) -> Tensor(a)")
library.impl("laid_out", _laid_out, "CompositeImplicitAutograd")


def _tensors_in(module: GraphModule) -> Iterator[tuple[Node, torch.Tensor, int]]:
    """Each with the identity of its storage."""
    for node in list(module.graph.nodes):
        tensor = inductor_private.traced_value(node)
        if isinstance(tensor, torch.Tensor) and inductor_private.plain_results(node):
            yield node, tensor, torch_private.storage_id(tensor.untyped_storage())


def _note_orders(module: GraphModule) -> None:
    """Of each new tensor. Its views, and what is written into it, then follow."""
    seen, likenesses = set(), eager_likenesses(module)
    for node, tensor, storage in _tensors_in(module):
        (like,), offset = likenesses[node], tensor.storage_offset()
        is_whole = type(offset) is int and offset == 0 and like.shape and is_dense(like.shape, like.strides)
        is_new = storage not in seen or like != Likeness.of(tensor)  # Dynamo may take a copy for a view.
        if node.op.startswith("call") and is_new and is_whole:
            node.meta[_NOTE] = memory_order(like.strides)
        seen.add(storage)


def note_eager_layouts(graph_module: GraphModule) -> None:
    """For a graph as Dynamo made it, whose dropouts have had their origins noted."""
    modules = graph_modules(graph_module)
    dropped = {
        storage
        for module in modules
        for node, _, storage in _tensors_in(module)
        if any((name := origin_of(user)) and OPS[name].has_widths for user in node.users)
    }
    for node, tensor, storage in _tensors_in(graph_module):
        if node.op == "placeholder" and storage in dropped and type(tensor.storage_offset()) is int:
            _keep_alignment(node, _plain_offset(tensor))
    for module in modules:
        _note_orders(module)


def allow_any_layout(node: Node) -> None:
    """For a tensor that is only copied."""
    node.meta.pop(_NOTE, None)


def restore_layouts(graph_module: GraphModule) -> None:
    """Those that were noted."""
    for module in graph_modules(graph_module):
        for node in [each for each in module.graph.nodes if _NOTE in each.meta]:
            order = [*node.meta.pop(_NOTE)]
            with module.graph.inserting_after(node):
                restored = module.graph.call_function(torch.ops.gems_dropout.laid_out.default, (node, order))
            restored.meta.update(node.meta)
            node.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        module.recompile()
