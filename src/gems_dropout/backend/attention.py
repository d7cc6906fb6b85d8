"""Decides what becomes of a call of SDPA, or of one of its backends' ops.

What `scaled_dot_product_attention` passes on reaches one of those, which decides again and does the counting.
"""

import functools
from collections.abc import Callable

import torch

from gems_dropout.ops.sdpa import fused_backends
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.ops.sdpa.whole import plan_whole
from gems_dropout.runtime import reasons
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import Decider
from gems_dropout.stock.attention_calls import ON_HOST, AttentionCall, require
from gems_dropout.stock.counters import counters
from gems_dropout.stock.recomputation import will_be_served_alike
from gems_dropout.stock.table import SDPA, AttentionOp


def _is_served_alike_or_counted() -> bool:
    is_alike = will_be_served_alike()
    counters[SDPA].stock_calls[reasons.CHECKPOINT].value += not is_alike
    return is_alike


def _served(plan: Plan, bytes_not_saved: int = 0) -> Plan:
    return plan._replace(tallies=((counters[SDPA].triton_calls, 1), (counters[SDPA].bytes_not_saved, bytes_not_saved)))


def _whole(draft: Draft, call: SdpaCall, *, is_math_op: bool) -> Plan:
    plan = plan_whole(draft, call, returns_weights=is_math_op)
    if plan.derivative and in_checkpoint():
        plan = plan._replace(condition=_is_served_alike_or_counted if is_math_op else will_be_served_alike)
    return _served(plan, call.bytes_not_saved * bool(plan.derivative))


def _sdpa(call: AttentionCall) -> Plan:
    return _whole(call.draft, call.cleared_as_stock_picks(), is_math_op=False)


def _math(call: AttentionCall) -> Plan:
    return _whole(call.draft, call.cleared(Backend.MATH), is_math_op=True)


def _flash(call: AttentionCall) -> Plan:
    return _served(fused_backends.plan_flash(call.draft, call.cleared(Backend.FLASH_ATTENTION)))


def _flash_backward(call: AttentionCall) -> Plan:
    named, saved = call.described, call.saved
    require(not named["cum_seq_q"] and named["grad_out"] and call.given["philox_seed"].device == call.draft.device)
    cleared = call.cleared(Backend.FLASH_ATTENTION)
    return fused_backends.plan_flash_backward(call.draft, cleared, named["grad_out"], saved, named["philox_seed"])


def _efficient(call: AttentionCall) -> Plan:
    cleared, computes_logsumexp = call.cleared(Backend.EFFICIENT_ATTENTION), call.given["compute_log_sumexp"]
    return _served(fused_backends.plan_efficient(call.draft, cleared, computes_logsumexp=computes_logsumexp))


def _efficient_backward(call: AttentionCall) -> Plan:
    named, saved = call.described, call.saved
    require(named["grad_out_"] and named["philox_offset"])
    (place, *others) = {call.given[name].device for name in ON_HOST}
    require(not others and (place.type == "cpu" or place == call.draft.device))
    return fused_backends.plan_efficient_backward(
        call.draft,
        call.cleared(Backend.EFFICIENT_ATTENTION),
        named["grad_out_"],
        saved,
        draw=(named["philox_seed"], named["philox_offset"]),
        is_draw_on_host=place.type == "cpu",
        bias_needs_grad=named["grad_input_mask"][3],
    )


# After these, no other op sees the call or would give the same reason.
_ENDS_AT_SDPA = (reasons.NOTHING_TO_DRAW, reasons.CUDNN, reasons.SMALL, reasons.POSTPONED, *reasons.FAULTS)
_ENDS_AT_A_BACKEND = tuple(each for each in reasons.ALL if each != reasons.NOTHING_TO_DRAW)
# Each op's decision, and the reasons that it counts.
_DECISIONS: dict[str, tuple[Callable[[AttentionCall], Plan], tuple[str, ...]]] = {
    SDPA: (_sdpa, _ENDS_AT_SDPA),
    "_scaled_dot_product_attention_math": (_math, _ENDS_AT_A_BACKEND),
    "_scaled_dot_product_flash_attention": (_flash, _ENDS_AT_A_BACKEND),
    "_scaled_dot_product_efficient_attention": (_efficient, _ENDS_AT_A_BACKEND),
    "_scaled_dot_product_flash_attention_backward": (_flash_backward, reasons.FAULTS),
    "_scaled_dot_product_efficient_attention_backward": (_efficient_backward, reasons.FAULTS),
}


def _decide(op: AttentionOp, min_elements: int, *arguments: object) -> Plan:
    given = torch_private.named_arguments(getattr(torch.ops.aten, op.name).default, arguments, {})
    if given["dropout_p"] in (0, 1):
        raise Declined(reasons.NOTHING_TO_DRAW, fits_any_tensor=True)
    require(0 < given["dropout_p"] < 1)
    return _DECISIONS[op.name][0](AttentionCall(given, min_elements))


@functools.lru_cache(maxsize=1024)
def attention_decider_for(op: AttentionOp, min_elements: int) -> Decider:
    return Decider(functools.partial(_decide, op, min_elements), counted_as=SDPA, counted=_DECISIONS[op.name][1])
