"""The pass over the joint graph: each dropout becomes a draw of bits, and plain operations that Inductor fuses."""

import functools
import itertools
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from gems_dropout.compiled import ordering
from gems_dropout.compiled.draws import BITS_FROM, DRAW_BITS, DRAW_STATE, Dropped
from gems_dropout.compiled.origins import origin_of
from gems_dropout.compiled.rates import KEEP_AT
from gems_dropout.ops.dropout import forward_scale
from gems_dropout.runtime.floats import FLOAT_TYPES, arithmetic_type
from gems_dropout.runtime.plan import ALIGNMENT
from gems_dropout.runtime.private import inductor_private
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from gems_dropout.stock.table import OPS
from gems_dropout.tiling.strides import memory_order

aten, prims = torch.ops.aten, torch.ops.prims


class _Builder:
    """Adds nodes before one that they replace, whose notes they inherit."""

    def __init__(self, replaced: Node) -> None:
        self.replaced = replaced
        self.input: Node = replaced.args[0]  # type: ignore[assignment]

    def call(self, op: Any, *arguments: object, policy: CheckpointPolicy | None = None, **keywords: object) -> Node:
        node = inductor_private.add_node(self.replaced, op, arguments, keywords)
        if policy:
            node.meta["recompute"] = policy
        return node

    def sizes(self, op: Any, values: tuple) -> list:
        """Of the input: a number where that is fixed, and else a node that asks for it."""
        return [each if type(each) is int else self.call(op, self.input, dim) for dim, each in enumerate(values)]

    def product(self, first: object, second: Any) -> Any:
        return self.call(operator.mul, first, second) if Node in (type(first), type(second)) else first * second

    def cast(self, node: Node, dtype: torch.dtype, policy: CheckpointPolicy | None = None) -> Node:
        return (
            node
            if node.meta["val"].dtype == dtype
            else self.call(prims.convert_element_type.default, node, dtype, policy=policy)
        )


def _draw(build: _Builder, dropped: Dropped) -> Node:
    # The Python replayer cannot draw during graph capture, and only `draw_bits` can then turn to stock.
    if ordering.is_recomputed(build.replaced) and (loading.module is not None or not target.has_stock):
        return build.call(BITS_FROM, build.call(DRAW_STATE, *dropped, policy=CheckpointPolicy.MUST_SAVE), *dropped)
    return build.call(DRAW_BITS, *dropped, policy=CheckpointPolicy.MUST_SAVE)


def _unpack(build: _Builder, bits: Node, dropped: Dropped) -> Node:
    """The bool mask. Unless each step is marked for recomputation, the partitioner saves it in place of the bits."""
    call = functools.partial(build.call, policy=CheckpointPolicy.MUST_RECOMPUTE)
    count, order = functools.reduce(build.product, dropped.shape, 1), dropped.order
    options: dict[str, Any] = {"dtype": torch.int64, "device": dropped.device, "requires_grad": False}
    index = call(prims.iota.default, count, start=0, step=1, **options)
    byte = call(inductor_private.unchecked_index(), bits, [call(aten.div.Tensor_mode, index, 8, rounding_mode="floor")])
    byte = call(prims.convert_element_type.default, byte, torch.int32)
    bit = call(prims.convert_element_type.default, call(aten.remainder.Scalar, index, 8), torch.int32)
    keep = call(aten.ne.Scalar, call(aten.bitwise_and.Scalar, call(aten.bitwise_right_shift.Tensor, byte, bit), 1), 0)
    keep = call(aten.view.default, keep, [dropped.shape[dim] for dim in order])
    return call(aten.permute.default, keep, [order.index(dim) for dim in range(len(order))])


def _offset(build: _Builder) -> int | Node:
    """Inductor would give its own buffer's offset for a bare one. Arithmetic on it keeps the value that was traced."""
    if type(offset := build.input.meta["val"].storage_offset()) is int:
        return offset
    return build.call(operator.mod, build.call(aten.sym_storage_offset.default, build.input), ALIGNMENT)


def _mask(build: _Builder, op: str, keep_probability: float | Node, result: torch.Tensor, site: int) -> Node:
    like, rate = build.input.meta["val"], keep_probability if isinstance(keep_probability, Node) else None
    dropped = Dropped(
        op=op,
        probability=0.0 if isinstance(keep_probability, Node) else keep_probability,
        dtype=like.dtype,
        shape=build.sizes(aten.sym_size.int, like.shape),
        strides=build.sizes(aten.sym_stride.int, like.stride()),
        offset=_offset(build),
        order=list(memory_order(list(map(inductor_private.typical_size, result.stride())))),
        device=like.device,
        site=site,
        rate=rate,
    )
    return _unpack(build, _draw(build, dropped), dropped)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _replace_dropout(node: Node, op: str, keep_probability: float, site: int) -> None:
    build, output = _Builder(node), node.meta["val"][0]
    if keep_probability:
        keep = _mask(build, op, keep_probability, output, site)
    else:
        shape = build.sizes(aten.sym_size.int, output.shape)
        keep = build.call(aten.full.default, shape, False, dtype=torch.bool, device=output.device)
    wide = arithmetic_type(output.dtype)
    product = build.call(aten.mul.Tensor, build.cast(build.input, wide), keep)
    scaled = build.call(aten.mul.Tensor, product, keep_probability and forward_scale(keep_probability, output.dtype))
    # PyTorch 2.11 traces the older op's mask as a float tensor, so the node is not asked for its dtype.
    results = build.cast(scaled, output.dtype), build.cast(keep, OPS[op].mask_type, CheckpointPolicy.MUST_RECOMPUTE)
    for item in list(node.users):
        _replace(item, results[item.args[1]])  # type: ignore[index]
    node.graph.erase_node(node)


def _replace_noise(node: Node, op: str, keep_probability: float | Node, site: int) -> None:
    build, noise = _Builder(node), node.meta["val"]
    keep = _mask(build, op, keep_probability, noise, site)
    _replace(node, build.cast(keep, noise.dtype, CheckpointPolicy.MUST_RECOMPUTE))


def _as_dropout(node: Node) -> tuple[str, Any] | None:
    """The op's name and its probability of keeping, if the node draws for one of the family."""
    origin = origin_of(node)
    match node.args:
        case [_, float() | int() as p, True | None] if node.target is aten.native_dropout.default and 0 <= p <= 1:
            return origin or "dropout", 1.0 - p  # Without an origin it comes from inside attention.
        case [_, Node() as rate] if node.target is KEEP_AT:
            return "dropout", rate
        case [_, float(keep)] if origin and node.target in (aten.bernoulli.p, aten._fused_dropout.default):
            return (origin, keep) if 0 < keep <= 1 and node.kwargs.get("generator") is None else None
    return None


def is_servable(like: torch.Tensor, op: str) -> bool:
    return (
        target.serves(like) and like.dtype in FLOAT_TYPES and not selfcheck.has_failed(OPS[op], like.device, like.dtype)
    )


def replace_dropouts(ops: frozenset[str], graph: torch.fx.Graph) -> None:
    """Whatever is not replaced runs as in eager PyTorch."""
    sites = itertools.count()
    for node in list(graph.nodes):
        if node.target is DRAW_STATE:  # a fused op's
            node.update_arg(Dropped._fields.index("site"), next(sites))
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif (
            (found := _as_dropout(node)) and found[0] in ops and is_servable(_Builder(node).input.meta["val"], found[0])
        ):
            replace = _replace_noise if node.target in (aten.bernoulli.p, KEEP_AT) else _replace_dropout
            replace(node, *found, next(sites))
    ordering.mark_draws_as_saved(graph)
