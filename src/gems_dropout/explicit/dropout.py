"""`gems_dropout::dropout`: every unfused dropout of the explicit door, and its own backward."""

from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit.keep_mask import either, keep_for
from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.elementwise import Alpha
from gems_dropout.ops.portable_dropout import ALPHA, PortableDropout
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.planned import launcher
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo

_launch = launcher("dropout", lambda draft, input, key, *settings: PortableDropout(*settings).plan(draft, input, key))


def counted_as(form: str, shared_from: int | None) -> str:
    """The aten op under whose name `stats()` reports such a call's rebuilt outputs."""
    return "feature_" * (shared_from == 2) + "alpha_" * (form == ALPHA) + "dropout"


def _formula(
    input: torch.Tensor, key: torch.Tensor, p: float, form: str, strides: Sequence[int], start: int
) -> torch.Tensor:
    arithmetic = PortableDropout(p, form, tuple(strides), start).arithmetic(input.dtype)
    wide = arithmetic_type(input.dtype)
    keep = keep_for(input, key, p, strides, start)
    output = input.to(wide) * either(keep, arithmetic.scale, 0.0, wide)
    if isinstance(arithmetic, Alpha):
        output = output + either(keep, arithmetic.kept_shift, arithmetic.dropped_shift, wide)
    return output.to(input.dtype)


def _fill(output: torch.Tensor, input: torch.Tensor, key: torch.Tensor, *settings: Any) -> torch.Tensor:
    """By plain operations, into `output`, which may be `input`."""
    p, form, strides, start = settings
    with torch.no_grad():
        for slab, first in slabs(input, strides, start):
            output[slab] = _formula(input[slab], key, p, form, strides, first)
    return output


def _run(input: torch.Tensor, key: torch.Tensor, p: float, form: str, strides: Sequence[int], start: int) -> Any:
    output = _launch(None, input, key, p, form, tuple(strides), start)
    return _fill(torch.empty_like(input), input, key, p, form, strides, start) if output is None else output


_IN_PLACE = None  # instead of a function that computes the op


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, key: torch.Tensor, settings: tuple, compute: Any) -> torch.Tensor:
        ctx.save_for_backward(key)
        ctx.settings = settings
        if compute is not _IN_PLACE:
            return compute(input, key, *settings)
        ctx.mark_dirty(input)
        return _fill(input, input, key, *settings)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return DROPOUT(grad, *ctx.saved_tensors, *PortableDropout(*ctx.settings).gradient()), None, None, None


_apply = applier(_Dropout)
DROPOUT = Operator(
    "dropout(Tensor input, Tensor key, float p, str form, SymInt[] strides, SymInt start) -> Tensor",
    run=_run,
    fake=lambda input, *rest: torch.empty_like(input),
    formula=_formula,
    differentiate=lambda compute, input, key, *settings: _apply(input, key, settings, compute),
)


def drop_in_place(input: torch.Tensor, key: torch.Tensor, *settings: Any) -> torch.Tensor:
    """For a plain eager call on a device that has no kernels."""
    if input.requires_grad and torch.is_grad_enabled():
        return _apply(input, key, settings, _IN_PLACE)
    torch.autograd.graph.increment_version(input)
    return _fill(input, input, key, *settings)
