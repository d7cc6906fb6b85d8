"""Decides what becomes of a call of SDPA, or of one of its backends' ops.

What `scaled_dot_product_attention` passes on reaches one of those, which decides again and does the counting.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.backend.stats import counters
from gems_dropout.ops.attention.attending import Operands, Saved, problem_of
from gems_dropout.ops.common.launching import check_circumstances
from gems_dropout.ops.fused.dropout_attention.formulas import scale_of
from gems_dropout.ops.sdpa import fused_backends, speed
from gems_dropout.ops.sdpa.calls import PATTERNS, Backend, SdpaCall
from gems_dropout.ops.sdpa.whole import plan_whole
from gems_dropout.rng.stock_stream import vector_width
from gems_dropout.runtime import reasons
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import Decider, draft_for
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from gems_dropout.stock.attention_probes import AttentionKind
from gems_dropout.stock.probes import Kind
from gems_dropout.stock.recomputation import will_be_served_alike
from gems_dropout.stock.table import OPS, SDPA, AttentionOp

MATHS_SAVED_BYTES = 9  # for each weight: the softmax, the mask and the dropped softmax
_ON_HOST = ("philox_seed", "philox_offset")  # The efficient backend's may be.


def _require(condition: object, reason: str = reasons.NO_ATTENTION_KERNEL) -> None:
    if not condition:
        raise Declined(reason)


def _check_math(given: dict[str, Any]) -> None:
    settings, dtype = torch.backends.cuda, given["query"].dtype
    has_choice = settings.flash_sdp_enabled() or settings.mem_efficient_sdp_enabled() or settings.cudnn_sdp_enabled()
    _require(has_choice, reasons.MATH_ALONE)
    _require(given.get("dropout_mask") is None and not (given["is_causal"] and given["attn_mask"] is not None))
    # Otherwise it drops weights of 16 bits.
    _require(dtype == torch.float32 or not settings.fp16_bf16_reduction_math_sdp_allowed())
    _require(not torch.is_autocast_enabled(target.device_type))


class _Call:
    """Its arguments by name: `given` has the real ones, and `described` a spec for each tensor."""

    def __init__(self, given: dict[str, Any], min_elements: int) -> None:
        self.given, self._min_elements = given, min_elements
        self.draft, described = draft_for(*given.values())
        self.described = dict(zip(given, described, strict=True))

    def cleared(self, backend: Backend) -> SdpaCall:
        """Unless it is declined."""
        draft, named = self.draft, self.described
        tensors = [each for name, each in self.given.items() if isinstance(each, torch.Tensor) and name not in _ON_HOST]
        _require(all(each.device == draft.device for each in tensors))
        if backend is Backend.MATH:
            _check_math(self.given)
        operands = Operands(
            named["query"], named["key"], named["value"], named.get("attn_mask") or named.get("attn_bias")
        )
        problem = problem_of(operands, diagonal=0 if named["is_causal"] else None)
        call = SdpaCall(backend, operands, problem, named["dropout_p"], scale_of(named["scale"], problem.depth))
        _require(call.weight_count >= self._min_elements, reasons.SMALL)
        self._check_backend(call)
        if backend is Backend.FLASH_ATTENTION and named["is_causal"]:  # Its last query sees the last key.
            call = call._replace(problem=problem._replace(diagonal=problem.shape[-1] - problem.shape[-2]))
        _require(speed.is_quicker(call, draft.chip), reasons.NOT_QUICKER)
        check_circumstances(draft)
        revision_of = functools.partial(selfcheck.revision_of, may_probe=not draft.is_captured)
        is_grouped = backend in PATTERNS and operands.keys.shape[1] < problem.shape[1]
        revision_of(AttentionKind(backend, draft.device, problem.dtype, is_grouped))
        if backend is Backend.MATH:
            dropout = Kind(OPS["dropout"], draft.device, torch.float32, vector_width(call.maths_weights))
            call = call._replace(revision=revision_of(dropout))
        return call

    def _check_backend(self, call: SdpaCall) -> None:
        """Stock raises its own error for most of what is declined here."""
        named, problem, (_, keys, values, bias) = self.described, call.problem, call.operands
        _require(problem.group == 1 or named.get("enable_gqa", True))
        _require(not named.get("enable_gqa") or min(len(each.shape) for each in call.operands[:3]) > 2)  # type: ignore[union-attr]
        _require(not bias or bias.dtype in (problem.dtype, torch.float32, torch.bool))
        if pattern := PATTERNS.get(call.backend):
            _require(len(problem.shape) == len(keys.shape) == len(values.shape) == 4)
            _require(call.weight_count < pattern.MAX_WEIGHTS)
        if call.backend is Backend.FLASH_ATTENTION:
            _require(problem.dtype.itemsize == 2 and problem.depth == problem.width and not bias)
            _require(
                not named.get("return_debug_mask")
                and not (named["is_causal"] and problem.shape[-2] > problem.shape[-1])
            )

    @property
    def saved(self) -> Saved:
        _require(self.described["logsumexp"] and self.described["out"] and self.described["philox_seed"])
        return Saved(self.described["logsumexp"], self.described["out"])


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
    return _served(plan, MATHS_SAVED_BYTES * call.weight_count * bool(plan.derivative and call.backend is Backend.MATH))


def _sdpa(call: _Call) -> Plan:
    backend = torch_private.sdpa_backend(**call.given)
    _require(backend != "CUDNN_ATTENTION", reasons.CUDNN)
    _require(backend in Backend.__members__)
    return _whole(call.draft, call.cleared(Backend[str(backend)]), is_math_op=False)


def _math(call: _Call) -> Plan:
    return _whole(call.draft, call.cleared(Backend.MATH), is_math_op=True)


def _flash(call: _Call) -> Plan:
    return _served(fused_backends.plan_flash(call.draft, call.cleared(Backend.FLASH_ATTENTION)))


def _flash_backward(call: _Call) -> Plan:
    named, saved = call.described, call.saved
    _require(not named["cum_seq_q"] and named["grad_out"] and call.given["philox_seed"].device == call.draft.device)
    cleared = call.cleared(Backend.FLASH_ATTENTION)
    return fused_backends.plan_flash_backward(call.draft, cleared, named["grad_out"], saved, named["philox_seed"])


def _efficient(call: _Call) -> Plan:
    cleared, computes_logsumexp = call.cleared(Backend.EFFICIENT_ATTENTION), call.given["compute_log_sumexp"]
    return _served(fused_backends.plan_efficient(call.draft, cleared, computes_logsumexp=computes_logsumexp))


def _efficient_backward(call: _Call) -> Plan:
    named, saved = call.described, call.saved
    _require(named["grad_out_"] and named["philox_offset"])
    (place, *others) = {call.given[name].device for name in _ON_HOST}
    _require(not others and (place.type == "cpu" or place == call.draft.device))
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
_DECISIONS: dict[str, tuple[Callable[[_Call], Plan], tuple[str, ...]]] = {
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
    _require(0 < given["dropout_p"] < 1)
    return _DECISIONS[op.name][0](_Call(given, min_elements))


@functools.lru_cache(maxsize=1024)
def attention_decider_for(op: AttentionOp, min_elements: int) -> Decider:
    return Decider(functools.partial(_decide, op, min_elements), counted_as=SDPA, counted=_DECISIONS[op.name][1])
