"""Runs a call that has been found eligible, with a backward that replays its mask."""

from typing import Any

import torch

from gems_dropout import recompute
from gems_dropout.backend.table import Family, Op
from gems_dropout.ops.dropout import DropoutCall
from gems_dropout.ops.masked import scale_by_mask
from gems_dropout.ops.native_dropout import draw_with_mask
from gems_dropout.ops.noise import NoiseCall
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo, is_plain_tensor, is_plain_thread
from gems_dropout.streams.stock import Revision

Call = DropoutCall | NoiseCall


class ReplayedDropout(torch.autograd.Function):
    # No `setup_context`: it doubles the host time, and transforms go to stock.
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, call: Call, inplace: bool) -> torch.Tensor:
        ctx.call = call
        if not inplace:
            return call.forward(input)
        ctx.mark_dirty(input)
        return call.forward_into(input, input)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        if torch.is_grad_enabled() or not (is_plain_tensor(grad) and is_plain_thread()):
            return ctx.call.backward_as_stock(grad), None, None
        return ctx.call.backward(grad), None, None


_apply_replayed = applier(ReplayedDropout)


def _replayed(op: Op, revision: Revision, input: torch.Tensor, p: float) -> tuple[torch.Tensor, int]:
    call = op.noise.draw(input, p) if op.noise else DropoutCall.draw(input, p, revision)
    inplace, bytes_not_saved = op.is_inplace, 0
    if input.requires_grad and torch.is_grad_enabled():
        output, bytes_not_saved = _apply_replayed(input, call, inplace), call.bytes_stock_saves(input)
    elif inplace:
        torch.autograd.graph.increment_version(input)
        output = call.forward_into(input, input)
    else:
        output = call.forward(input)
    if not inplace and (scope := recompute.active.scope):
        scope.offer(output, input, call.forward_into)
    return output, bytes_not_saved


def serve(op: Op, revision: Revision, input: torch.Tensor, second: Any, third: Any = None) -> tuple[Any, int]:
    """The op's result for aten's arguments, and the bytes that stock would have saved for backward."""
    if op.family is Family.REPLAYED:
        return _replayed(op, revision, input, second)
    if op.family is Family.READS_MASK:
        return scale_by_mask(input, mask=second, scale=third), 0
    if op.is_legacy:
        return draw_with_mask(input, second, op.mask_type, revision, generator=third), 0
    return draw_with_mask(input, 1 - second, op.mask_type, revision), 0
