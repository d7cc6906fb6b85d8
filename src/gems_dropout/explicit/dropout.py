"""`gems_dropout::dropout`: every unfused dropout of the explicit door, and its own backward."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit.keep_mask import either, keep_for
from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.alpha import SELU_SATURATION, Alpha, alpha_scale
from gems_dropout.ops.scale import Scale
from gems_dropout.runtime.device import is_served
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo
from gems_dropout.streams.portable import PortablePattern, inverse_keep, portable_mask

# The op's `form`. Exported programs hold these words, so they stay as they are.
INVERTED = "inverted"
UNSCALED = "unscaled"
ALPHA = "alpha"
ALPHA_GRADIENT = "alpha_gradient"


@functools.lru_cache(maxsize=1024)
def _arithmetic(form: str, p: float, dtype: torch.dtype) -> Scale | Alpha:
    if p == 1 or form == INVERTED:
        return Scale(inverse_keep(p))
    if form == UNSCALED:
        return Scale(1.0)
    scale = alpha_scale(p)
    if form == ALPHA_GRADIENT:
        return Scale(scale)
    if form != ALPHA:
        raise ValueError(f"unknown form of dropout: {form!r}")
    return Alpha(scale, SELU_SATURATION * scale * p, SELU_SATURATION * scale * (p - 1), arithmetic_type(dtype))


def _formula(
    input: torch.Tensor, key: torch.Tensor, p: float, form: str, strides: Sequence[int], start: int
) -> torch.Tensor:
    arithmetic, wide = _arithmetic(form, p, input.dtype), arithmetic_type(input.dtype)
    keep = keep_for(input, key, p, strides, start)
    output = input.to(wide) * either(keep, arithmetic.scale, 0.0, wide)
    if isinstance(arithmetic, Alpha):
        output = output + either(keep, arithmetic.kept_shift, arithmetic.dropped_shift, wide)
    return output.to(input.dtype)


def fill(
    output: torch.Tensor,
    input: torch.Tensor,
    key: torch.Tensor,
    p: float,
    form: str,
    strides: Sequence[int],
    start: int,
) -> torch.Tensor:
    """Compute the op into `output`, which may be `input`."""
    if is_served(input):
        mask = portable_mask(PortablePattern(tuple(strides), start), p, key)
        return _arithmetic(form, p, input.dtype).apply(mask, output, input)
    with torch.no_grad():
        for slab, first in slabs(input, strides, start):
            output[slab] = _formula(input[slab], key, p, form, strides, first)
    return output


_IN_PLACE = None  # instead of a function that computes the op


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, key: torch.Tensor, settings: tuple, compute: Any) -> torch.Tensor:
        ctx.save_for_backward(key)
        ctx.settings = settings
        if compute is not _IN_PLACE:
            return compute(input, key, *settings)
        ctx.mark_dirty(input)
        return fill(input, input, key, *settings)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        p, form, strides, start = ctx.settings
        form = ALPHA_GRADIENT if form == ALPHA else form
        return DROPOUT(grad, *ctx.saved_tensors, p, form, strides, start), None, None, None


_apply = applier(_Dropout)
DROPOUT = Operator(
    "dropout(Tensor input, Tensor key, float p, str form, SymInt[] strides, SymInt start) -> Tensor",
    run=lambda input, *rest: fill(torch.empty_like(input), input, *rest),
    fake=lambda input, *rest: torch.empty_like(input),
    formula=_formula,
    differentiate=lambda compute, input, key, *settings: _apply(input, key, settings, compute),
)


def drop_in_place(input: torch.Tensor, key: torch.Tensor, *settings: Any) -> torch.Tensor:
    """For a plain eager call."""
    if input.requires_grad and torch.is_grad_enabled():
        return _apply(input, key, settings, _IN_PLACE)
    torch.autograd.graph.increment_version(input)
    return fill(input, input, key, *settings)
