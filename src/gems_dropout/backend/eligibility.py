"""Decides whether a call is served. Each function gives a reason to hand it to stock, or None."""

from collections.abc import Callable

import torch

from gems_dropout.backend import reasons
from gems_dropout.backend.table import Family, Op
from gems_dropout.ops.arguments import broadcasts, check_inference_write
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.device import is_capturing, is_served
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.tiling.strides import may_overlap

ArgumentCheck = Callable[..., str | None]


def argument_check(op: Op) -> ArgumentCheck:
    """A function of the op's own arguments, made once because small calls pay for every lookup in it."""
    least_rank = 2 if op.is_per_channel else 0
    is_inplace, mask_type = op.is_inplace, torch.uint8 if op.is_legacy else torch.bool

    def replayed(input: torch.Tensor, p: float, train: bool) -> str | None:
        if not 0 <= p <= 1:
            return reasons.UNSUPPORTED
        if not train or p == 0 or p == 1:
            return reasons.NOTHING_TO_DRAW
        if input.dtype not in FLOAT_TYPES or (least_rank and input.dim() < least_rank):
            return reasons.UNSUPPORTED
        if is_inplace and (torch_private.autograd_refuses_writing(input) or may_overlap(input.shape, input.stride())):
            check_inference_write(input)
            return reasons.UNWRITABLE
        return None

    def native(input: torch.Tensor, p: float, train: bool | None) -> str | None:
        if not 0 <= p <= 1 or input.dtype not in FLOAT_TYPES:
            return reasons.UNSUPPORTED
        return reasons.NOTHING_TO_DRAW if train is False or p == 1 else None

    def legacy(input: torch.Tensor, keep: float, generator: torch.Generator | None) -> str | None:
        is_foreign = generator is not None and generator.device.type != input.device.type
        return reasons.UNSUPPORTED if is_foreign or not 0 < keep <= 1 or input.dtype not in FLOAT_TYPES else None

    def masked(input: torch.Tensor, mask: torch.Tensor, scale: float) -> str | None:
        fits = mask.dtype == mask_type and mask.device == input.device and broadcasts(mask, input)
        return None if fits and input.dtype in FLOAT_TYPES else reasons.UNSUPPORTED

    if op.family is Family.RETURNS_MASK:
        return legacy if op.is_legacy else native
    return replayed if op.family is Family.REPLAYED else masked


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
