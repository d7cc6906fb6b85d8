"""Whether our kernels can stand in for a call of SDPA, or of one of its backends' ops, here and now."""

import functools
from typing import Any

import torch

from gems_dropout.ops.attention.attending import Operands, Saved, problem_of
from gems_dropout.ops.common.launching import check_circumstances
from gems_dropout.ops.fused.dropout_attention.formulas import scale_of
from gems_dropout.ops.sdpa import speed
from gems_dropout.ops.sdpa.calls import PATTERNS, Backend, SdpaCall
from gems_dropout.rng.stock_stream import vector_width
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from gems_dropout.stock.attention_probes import AttentionKind
from gems_dropout.stock.probes import Kind
from gems_dropout.stock.table import OPS

ON_HOST = ("philox_seed", "philox_offset")  # The efficient backend's may be.


def require(condition: object, reason: str = reasons.NO_ATTENTION_KERNEL) -> None:
    if not condition:
        raise Declined(reason)


def _check_math(given: dict[str, Any]) -> None:
    settings, dtype = torch.backends.cuda, given["query"].dtype
    has_choice = settings.flash_sdp_enabled() or settings.mem_efficient_sdp_enabled() or settings.cudnn_sdp_enabled()
    require(has_choice, reasons.MATH_ALONE)
    require(given.get("dropout_mask") is None and not (given["is_causal"] and given["attn_mask"] is not None))
    # Otherwise it drops weights of 16 bits.
    require(dtype == torch.float32 or not settings.fp16_bf16_reduction_math_sdp_allowed())
    require(not torch.is_autocast_enabled(target.device_type))


def _real(value: Any) -> Any:
    """Stock's choice of a backend takes no fake tensor."""
    if not torch_private.is_fake(value):
        return value
    empty = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return empty.requires_grad_(value.requires_grad)


class AttentionCall:
    """Its arguments by name: `given` has the real ones, and `described` a spec for each tensor."""

    def __init__(self, given: dict[str, Any], min_elements: int, *, after: int = 0) -> None:
        """In the plan they come `after` so many other arguments."""
        self.given, self._min_elements = given, min_elements
        self.draft, described = draft_for(*[None] * after, *given.values())
        self.described = dict(zip(given, described[after:], strict=True))

    def cleared(self, backend: Backend) -> SdpaCall:
        """Unless it is declined."""
        draft, named = self.draft, self.described
        tensors = [each for name, each in self.given.items() if isinstance(each, torch.Tensor) and name not in ON_HOST]
        require(all(each.device == draft.device for each in tensors))
        if backend is Backend.MATH:
            _check_math(self.given)
        operands = Operands(
            named["query"], named["key"], named["value"], named.get("attn_mask") or named.get("attn_bias")
        )
        problem = problem_of(operands, diagonal=0 if named["is_causal"] else None)
        call = SdpaCall(backend, operands, problem, named["dropout_p"], scale_of(named["scale"], problem.depth))
        require(call.weight_count >= self._min_elements, reasons.SMALL)
        self._check_backend(call)
        if backend is Backend.FLASH_ATTENTION and named["is_causal"]:  # Its last query sees the last key.
            call = call._replace(problem=problem._replace(diagonal=problem.shape[-1] - problem.shape[-2]))
        require(speed.is_quicker(call, draft.chip), reasons.NOT_QUICKER)
        check_circumstances(draft)
        revision_of = functools.partial(selfcheck.revision_of, may_probe=not draft.is_captured)
        is_grouped = backend in PATTERNS and operands.keys.shape[1] < problem.shape[1]
        revision_of(AttentionKind(backend, draft.device, problem.dtype, is_grouped))
        if backend is Backend.MATH:
            dropout = Kind(OPS["dropout"], draft.device, torch.float32, vector_width(call.maths_weights))
            call = call._replace(revision=revision_of(dropout))
        return call

    def cleared_as_stock_picks(self) -> SdpaCall:
        """For a call of SDPA itself."""
        backend = torch_private.sdpa_backend(**{name: _real(each) for name, each in self.given.items()})
        require(backend != "CUDNN_ATTENTION", reasons.CUDNN)
        require(backend in Backend.__members__)
        return self.cleared(Backend[str(backend)])

    def _check_backend(self, call: SdpaCall) -> None:
        """Stock raises its own error for most of what is declined here."""
        named, problem, (_, keys, values, bias) = self.described, call.problem, call.operands
        require(problem.group == 1 or named.get("enable_gqa", True))
        require(not named.get("enable_gqa") or min(len(each.shape) for each in call.operands[:3]) > 2)  # type: ignore[union-attr]
        require(not bias or bias.dtype in (problem.dtype, torch.float32, torch.bool))
        if pattern := PATTERNS.get(call.backend):
            require(len(problem.shape) == len(keys.shape) == len(values.shape) == 4)
            require(call.weight_count < pattern.MAX_WEIGHTS)
        if call.backend is Backend.FLASH_ATTENTION:
            require(problem.dtype.itemsize == 2 and problem.depth == problem.width and not bias)
            require(
                not named.get("return_debug_mask")
                and not (named["is_causal"] and problem.shape[-2] > problem.shape[-1])
            )

    @property
    def saved(self) -> Saved:
        require(self.described["logsumexp"] and self.described["out"] and self.described["philox_seed"])
        return Saved(self.described["logsumexp"], self.described["out"])
