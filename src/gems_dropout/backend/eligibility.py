"""Decides whether a call is served. Each function gives a reason to hand it to stock, or None."""

from typing import Any

import torch

from gems_dropout.backend import reasons
from gems_dropout.backend.table import Family, Op
from gems_dropout.ops.arguments import broadcasts, check_inference_write
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.device import is_capturing, is_served
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.tiling.strides import may_overlap


def _replayed(op: Op, input: torch.Tensor, p: float, train: bool) -> str | None:
    if not 0 <= p <= 1:
        return reasons.UNSUPPORTED
    if not train or p == 0 or p == 1:
        return reasons.NOTHING_TO_DRAW
    if input.dtype not in FLOAT_TYPES or (op.is_per_channel and input.dim() < 2):
        return reasons.UNSUPPORTED
    if op.is_inplace and (torch_private.autograd_refuses_writing(input) or may_overlap(input.shape, input.stride())):
        check_inference_write(input)
        return reasons.UNWRITABLE
    return None


def _native(input: torch.Tensor, p: float, train: bool | None) -> str | None:
    if not 0 <= p <= 1 or input.dtype not in FLOAT_TYPES:
        return reasons.UNSUPPORTED
    return reasons.NOTHING_TO_DRAW if train is False or p == 1 else None


def _legacy(input: torch.Tensor, keep: float, generator: torch.Generator | None) -> str | None:
    is_foreign = generator is not None and generator.device.type != input.device.type
    return reasons.UNSUPPORTED if is_foreign or not 0 < keep <= 1 or input.dtype not in FLOAT_TYPES else None


def _masked(op: Op, input: torch.Tensor, mask: torch.Tensor) -> str | None:
    fits = mask.dtype == op.mask_type and mask.device == input.device and broadcasts(mask, input)
    return None if fits and input.dtype in FLOAT_TYPES else reasons.UNSUPPORTED


def reason_from_arguments(op: Op, keyset: Any, input: torch.Tensor, second: Any, third: Any) -> str | None:
    if not torch_private.is_plain_call(keyset, input):
        return reasons.NOT_PLAIN
    if op.family is Family.REPLAYED:
        return _replayed(op, input, second, third)
    if op.family is Family.READS_MASK:
        return _masked(op, input, second)
    return _legacy(input, second, third) if op.is_legacy else _native(input, second, third)


def reason_from_circumstances(op: Op, input: torch.Tensor) -> str | None:
    """For a call whose arguments are fine."""
    if not input.numel():
        return reasons.NOTHING_TO_DRAW
    if not is_served(input):
        return reasons.NOT_PLAIN
    if not torch_private.is_plain_thread():
        return reasons.TRANSFORM
    if is_capturing(input.device):
        return reasons.GRAPH_CAPTURE  # Python cannot read the generator's offset during capture.
    if op.family is Family.REPLAYED and torch_private.in_checkpoint():
        # It matches saved tensors by position, and the backend may be off when it recomputes them.
        return reasons.CHECKPOINT
    if op.noise and not op.noise.is_drawn_at_once(input):
        return reasons.HUGE_NOISE
    return None
