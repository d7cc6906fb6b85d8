"""Declines a call for its arguments' sake."""

from collections.abc import Callable

import torch

from gems_dropout.ops.common.checks import broadcasts, check_inference_write
from gems_dropout.recompute.scope import current_scope, open_scopes
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES
from gems_dropout.stock.table import AtenOp, Family
from gems_dropout.tiling.strides import may_overlap


def _require(condition: object, reason: str = reasons.UNSUPPORTED) -> None:
    if not condition:
        raise Declined(reason)


def _check_composite(op: AtenOp, input: torch.Tensor, p: float, train: bool) -> None:
    _require(0 <= p <= 1)
    _require(p != 1, reasons.NOTHING_TO_DRAW)
    _require(input.dtype in FLOAT_TYPES and not (op.is_per_channel and input.dim() < 2))
    if op.is_inplace and (torch_private.autograd_refuses_writing(input) or may_overlap(input.shape, input.stride())):
        check_inference_write(input)
        raise Declined(reasons.UNWRITABLE)


def _check_native(op: AtenOp, input: torch.Tensor, p: float, train: bool | None) -> None:
    _require(0 <= p <= 1 and input.dtype in FLOAT_TYPES)
    _require(train is not False and p != 1, reasons.NOTHING_TO_DRAW)


def _check_legacy(op: AtenOp, input: torch.Tensor, keep: float, generator: torch.Generator | None = None) -> None:
    _require(generator is None or generator.device.type == input.device.type)
    _require(0 < keep <= 1 and input.dtype in FLOAT_TYPES)


def _check_masked(op: AtenOp, input: torch.Tensor, mask: torch.Tensor, scale: float) -> None:
    _require(mask.dtype == op.mask_type and mask.device == input.device and broadcasts(mask.shape, input.shape))
    _require(input.dtype in FLOAT_TYPES)


def check_arguments(op: AtenOp, *arguments: object) -> None:
    """For a call that is not the identity."""
    checks: dict[Family, Callable[..., None]] = {
        Family.COMPOSITE: _check_composite,
        Family.RETURNS_MASK: _check_legacy if op.is_legacy else _check_native,
        Family.READS_MASK: _check_masked,
    }
    checks[op.family](op, *arguments)


def _is_refused_in_place(op: AtenOp, arguments: tuple) -> bool:
    try:
        _check_composite(op, *arguments)
    except Declined:
        return True
    return False


def is_identity(op: AtenOp, arguments: tuple) -> bool:
    """Whether stock returns the input itself, whatever that is."""
    return op.is_composite and (arguments[1] == 0 or (not arguments[2] and 0 <= arguments[1] <= 1))


def is_small(op: AtenOp, min_elements: int, arguments: tuple) -> bool:
    """Small calls pay for every look, so they get only those that keep a refused call from drawing."""
    input = arguments[0]
    count = input.numel() if type(input) in PLAIN_CLASSES else None
    return (
        type(count) is int  # Comparing a symbolic size would specialise a traced program on it.
        and count < min_elements
        and input.dtype in FLOAT_TYPES
        and not (open_scopes and current_scope())  # Its caller has asked for memory, which only a served call saves.
        and not (op.is_inplace and _is_refused_in_place(op, arguments))
    )
