"""Gives a reason to hand a call to stock for its arguments' sake, or None."""

from typing import Any

import torch

from gems_dropout.backend import reasons
from gems_dropout.backend.table import Family, Op
from gems_dropout.ops.arguments import broadcasts, check_inference_write
from gems_dropout.recompute.scope import current_scope, open_scopes
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.torch_private import PLAIN_CLASSES
from gems_dropout.tiling.strides import may_overlap


def _replayed(op: Op, input: torch.Tensor, p: float, train: bool) -> str | None:
    if not 0 <= p <= 1:
        return reasons.UNSUPPORTED
    if p == 1:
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


def _legacy(input: torch.Tensor, keep: float, generator: torch.Generator | None = None) -> str | None:
    is_foreign = generator is not None and generator.device.type != input.device.type
    return reasons.UNSUPPORTED if is_foreign or not 0 < keep <= 1 or input.dtype not in FLOAT_TYPES else None


def _masked(op: Op, input: torch.Tensor, mask: torch.Tensor, scale: float) -> str | None:
    fits = mask.dtype == op.mask_type and mask.device == input.device and broadcasts(mask, input)
    return None if fits and input.dtype in FLOAT_TYPES else reasons.UNSUPPORTED


def reason_from_arguments(op: Op, *arguments: Any) -> str | None:
    """For a call that is not the identity."""
    if op.is_composite:
        return _replayed(op, *arguments)
    if op.family is Family.READS_MASK:
        return _masked(op, *arguments)
    return _legacy(*arguments) if op.is_legacy else _native(*arguments)


def is_identity(op: Op, arguments: tuple) -> bool:
    """Whether stock returns the input itself, whatever that is."""
    return op.is_composite and (arguments[1] == 0 or (not arguments[2] and 0 <= arguments[1] <= 1))


def is_small(op: Op, min_elements: int, arguments: tuple) -> bool:
    """Small calls pay for every look, so they get only those that keep a refused call from drawing."""
    input = arguments[0]
    count = input.numel() if type(input) in PLAIN_CLASSES else None
    return (
        type(count) is int  # Comparing a symbolic size would specialise a traced program on it.
        and count < min_elements
        and input.dtype in FLOAT_TYPES
        and not (open_scopes and current_scope())  # Its caller has asked for memory, which only a served call saves.
        and not (op.is_inplace and _replayed(op, *arguments))
    )
