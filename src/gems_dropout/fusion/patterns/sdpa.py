"""`F.scaled_dot_product_attention` with dropout, on the mask of the backend that stock picks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gems_dropout.fusion.matching.formulas import Name, Term, sdpa, term_of
from gems_dropout.fusion.matching.matches import Match, Pattern, Replacement
from gems_dropout.fusion.matching.operations import example
from gems_dropout.ops.sdpa.calls import SdpaCall
from gems_dropout.ops.sdpa.whole import plan_whole
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import cast
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.private.torch_private import backend_settings
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import target
from gems_dropout.stock.attention_calls import AttentionCall
from gems_dropout.stock.clearance import check_recomputation
from gems_dropout.stock.fused_calls import bytes_not_saved

NAME = "attention"
FLASH_ALIGNMENT = 8  # Stock pads other head dimensions, and saves those copies.

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def formula(q: Name, k: Name, v: Name, mask: Name, p: Name, causal: Name, scale: Name, gqa: Name) -> Term:
    return sdpa(q, k, v, mask, p, causal, scale, gqa)


def cleared(arguments: Sequence[object], *, after: int = 0) -> tuple[Draft, SdpaCall]:
    """For the formula's arguments, once autocast's casts have been made."""
    with torch.autocast(target.device_type, enabled=False):
        given = AttentionCall(dict(zip(_ARGUMENTS, arguments, strict=True)), min_elements=0, after=after)
        return given.draft, given.cleared_as_stock_picks()


def _decide(generator: None, settings: tuple, protects_any_bias: bool, *arguments: object) -> Plan:
    draft, call = cleared(arguments, after=3)
    check_recomputation(draft)
    plan = plan_whole(draft, call._replace(protects_any_bias=protects_any_bias))
    return plan._replace(tallies=((bytes_not_saved, call.bytes_not_saved),)) if plan.derivative else plan


_planned = PlannedFunction("fused sdpa", _decide, counted=())


def attention(*, tensors: list, settings: list, dtype: torch.dtype | None, protects_any_bias: bool) -> Any:
    if dtype:
        tensors = [cast(each, dtype) if each is not None and each.is_floating_point() else each for each in tensors]
    return _planned(None, [*map(int, backend_settings(target.device_type))], protects_any_bias, *tensors, *settings)


def _replacement(match: Match) -> Replacement:
    tensors: list[Tensor] = [example(each) for each in (match.q, match.k, match.v, match.mask) if each]
    if any(each.dtype == torch.float64 for each in tensors):
        raise Declined("no attention kernel takes fp64")
    is_padded = tensors[0].shape[-1] % FLASH_ALIGNMENT != 0
    factors = [match.kept(each, unless=not is_padded) for each in (match.q, match.k, match.v)]
    is_cast = match.mask and match.autocast and tensors[3].dtype not in (torch.bool, match.autocast)
    operands = {
        "tensors": [*factors, match.mask],
        "settings": [match.p, match.causal, match.scale, match.gqa],
        "dtype": match.autocast,
        "protects_any_bias": bool(match.mask) and not is_cast and match.needs_copy(match.mask),
    }
    return Replacement(attention, operands)


PATTERNS = [Pattern(NAME, term_of(formula), _replacement)]
