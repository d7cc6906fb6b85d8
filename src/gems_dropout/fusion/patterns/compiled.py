"""The patterns that run ahead of Inductor: attention and LoRA, which it cannot make itself.

Compiled code has no way back to the original nodes. So each is decided here, for the sizes that the graph has now.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from gems_dropout.compiled.fused_ops import NAMES, fused_call
from gems_dropout.compiled.layouts import allow_any_layout
from gems_dropout.compiled.unpacking import is_servable
from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.matching.dry_runs import dry_value
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.normalise import shape_of
from gems_dropout.fusion.matching.operations import example
from gems_dropout.fusion.patterns import attention, lora, sdpa
from gems_dropout.fusion.settings import Settings
from gems_dropout.ops.fused.description import ForwardCall
from gems_dropout.ops.fused.dropout_attention.laid_out import GradientOrders, LaidOutCall, order_like
from gems_dropout.ops.sdpa.calls import PATTERNS as STREAMS
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import cast
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.runtime.private.dynamo_private import hint
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import target
from gems_dropout.tiling.strides import compacted

NEEDS_NATIVE = Obstacle.of("compiled code calls our kernels only through the native replayer", Advice.BUILD)


class _Decided(NamedTuple):
    call: ForwardCall
    operands: list  # the node for each slot of its specs
    stream: str
    dropped: TensorSpec


def _spec(slot: int, value: Any) -> Any:
    return TensorSpec.of_fake(slot, value) if isinstance(value, Tensor) else value


def _as_eagerly(operands: Any, pattern: Pattern, match: Match) -> _Decided | None:
    """`operands` is the struct whose fields that pattern gives."""
    if not (replacement := pattern.replacement(match)):
        return None
    given = [replacement.operands[name] for name in operands.__match_args__]
    values, device = [*map(dry_value, given)], example(match.root).device
    is_on_one_device = all(each.device == device for each in values if isinstance(each, Tensor))
    call, dropped, *_ = operands(*[_spec(*each) for each in enumerate(values)]).as_call(device)
    if not (is_on_one_device and dropped.numel and is_servable(example(match.dropped), "dropout")):
        raise Declined(reasons.UNSUPPORTED)
    if replacement.operands.get("order"):
        allow_any_layout(match.root)
    return _Decided(call, given, "dropout", dropped)


def _sdpa(pattern: Pattern, match: Match) -> _Decided:
    def as_taken(tensor: Node | None, *, dtype: torch.dtype | None) -> Node | None:
        is_cast = tensor and match.autocast and dtype not in (torch.bool, torch.float64)
        return match.call(cast, tensor, match.autocast) if is_cast else tensor

    mask_dtype = match.mask and example(match.mask).dtype
    factors = [as_taken(each, dtype=example(each).dtype) for each in (match.q, match.k, match.v)]
    tensors = [dry_value(each) for each in (*factors, as_taken(match.mask, dtype=mask_dtype))]
    causal, scale, gqa = map(dry_value, (match.causal, match.scale, match.gqa))
    with torch.set_grad_enabled(example(match.root).requires_grad):
        _, picked = sdpa.cleared([*tensors, hint(example(match.p)), causal, scale, gqa])
    stream = STREAMS.get(picked.backend)
    most = stream.MAX_WEIGHTS if stream else math.inf
    weights = math.prod(example(match.root).shape[:-1]) * example(match.k).shape[-2]
    # Comparing a symbolic size guards the graph against larger ones.
    if picked.problem.diagonal or (math.isfinite(most) and weights >= most):
        raise Declined(reasons.NO_ATTENTION_KERNEL)
    queries, keys, values, bias = picked.operands
    order = order_like(_spec(-1, dry_value(match.root)))
    call = LaidOutCall(
        queries, keys, values, bias, causal, scale, output_order=order, **GradientOrders.like(queries, keys, values)
    )
    mask = match.mask and as_taken(match.call(compacted, match.mask), dtype=mask_dtype)
    name = picked.backend.value if stream else "dropout"
    return _Decided(call, [*factors, mask], name, picked.maths_weights._replace(slot=-1))


def _probability(match: Match, stream: str) -> Any:
    if (p := match.p) is None or stream != "dropout":
        return p
    return match.call(operator.sub, 1.0, p) if isinstance(p, Node) else 1.0 - p


def _compiled(pattern: Pattern, decide: Callable[..., _Decided | None], is_wanted: Callable[[Node], bool]) -> Pattern:
    def replacement(match: Match) -> Replacement | None:
        if not (is_wanted(match.draw) and target.serves(example(match.root))):
            return None
        if target.has_stock and not loading.is_native():  # Python cannot draw while a CUDA graph is captured.
            raise Declined(NEEDS_NATIVE)
        match.is_compiled = True
        if not (decided := decide(pattern, match)):
            return None
        call, nodes, stream, dropped = decided
        operands: Mapping[str, Any] = {
            "name": NAMES[type(call)],
            "fields": {
                name: nodes[each.slot] if type(each) is TensorSpec else each for name, each in vars(call).items()
            },
            "stream": stream,
            "probability": _probability(match, stream),
            "dtype": dropped.dtype,
            "like": nodes[dropped.slot] if dropped.slot >= 0 else None,
            "shape": shape_of(match.root),
        }
        return Replacement(fused_call, operands, may_decline=False)

    return pattern._replace(replacement=replacement)


def patterns_ahead_of_inductor(settings_at: Callable[[Node], Settings | None]) -> list[Pattern]:
    """A node without settings is left alone."""

    def is_wanted(node: Node) -> bool:
        return settings_at(node) is not None

    def is_wanted_at_zero(node: Node) -> bool:
        return getattr(settings_at(node), "even_at_zero", False)

    attended, adapted = (functools.partial(_as_eagerly, each) for each in (attention.Attended, lora.Adapted))
    return [
        *[_compiled(each, _sdpa, is_wanted) for each in sdpa.PATTERNS],
        *[_compiled(each, attended, is_wanted) for each in attention.PATTERNS],
        *[_compiled(each, adapted, is_wanted) for each in lora.PATTERNS],
        *[_compiled(each, adapted, is_wanted_at_zero) for each in lora.PATTERNS_AT_ZERO],
    ]
