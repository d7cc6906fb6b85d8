"""`gems_dropout::dropout_add_norm_backward`."""

from typing import Any, NamedTuple

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.operands import Optional
from gems_dropout.explicit.rows import MASK_SCHEMA, Placement, column_sums, dropped, empty_if, packed, wide_sum
from gems_dropout.explicit.slabs import part, slabs
from gems_dropout.ops import dropout_add_norm as planners
from gems_dropout.ops.kernels.dropout_add_norm import SHRINKAGE
from gems_dropout.ops.rowwise import empty_rows, given_mask, sum_columns
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.planned import launcher

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class _Backward(NamedTuple):
    grad: Any
    grad_total: Any
    total: Any
    moments: Any
    weight: Any
    eps: float
    centred: bool
    residual_dtype: torch.dtype | None  # None if the residual needs no gradient
    sums: int  # how many of the gradients of weight, bias and input_bias are needed
    key: Any
    p: float
    strides: tuple[int, ...]
    start: int


def fits_kernel(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and tensor.shape[-1] <= planners.MAX_ROW


def normalise(total: torch.Tensor, eps: float, centred: bool) -> Results:
    """The normalised rows, their means and their inverse deviations."""
    mean = total.mean(-1, keepdim=True) if centred else total.new_zeros((*total.shape[:-1], 1))
    total = total - mean
    inverse_deviation = (total.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal()
    return total * inverse_deviation, mean, inverse_deviation


def scaled_rows(total: torch.Tensor, chosen: torch.Tensor, factor: float) -> torch.Tensor:
    """The `chosen` rows times `factor`, which only says how they are stored, so gradients pass unchanged."""
    values = total.detach()
    return torch.where(chosen, values * factor + (total - values), total)


def _fake(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    grad = call.grad
    grad_residual = empty_if(call.residual_dtype is not None, grad, call.residual_dtype or grad.dtype)
    return (empty_if(True, grad, grad.dtype), grad_residual, call.moments.new_empty((call.sums, grad.shape[-1])))


def _formula(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    total = wide_sum(call.total)
    if call.total.dtype == torch.float16:
        total = scaled_rows(total, call.moments[..., 1:] < 0, SHRINKAGE.value)
    # From `total` and not the saved moments, which a second derivative would take for constants.
    normed, _, inverse_deviation = normalise(total, call.eps, call.centred)
    grad = wide_sum(call.grad)
    weighted = grad * call.weight
    projection = normed * (weighted * normed).mean(-1, keepdim=True)
    if call.centred:
        projection = projection + weighted.mean(-1, keepdim=True)
    grad_total = wide_sum((weighted - projection) * inverse_deviation, call.grad_total)
    grad_input = dropped(grad_total, *call[-4:])
    sums = torch.stack([column_sums(each) for each in (grad * normed, grad, grad_input)[: call.sums]])
    grad_residual = grad_total.to(call.residual_dtype) if call.residual_dtype else call.grad.new_empty(0)
    return grad_input.to(call.grad.dtype), grad_residual, sums


def _plan(draft: Draft, *arguments: Any) -> Plan:
    call = _Backward(*arguments)
    grad, width = call.grad, call.grad.shape[-1]
    grad_input, grad_residual, partial_sums = planners.backward(
        draft,
        given_mask(draft, grad.shape, *call[-4:]),
        grad,
        grad_total=call.grad_total,
        total=call.total,
        moments=call.moments,
        weight=call.weight,
        centred=call.centred,
        input_dtype=grad.dtype,
        residual_dtype=call.residual_dtype,
        sums=call.sums,
    )
    sums = empty_rows(draft, partial_sums.dtype, (call.sums, width))
    sum_columns(draft, partial_sums, [sums] * call.sums, spacing=width)
    return draft.finish(grad_input, grad_residual or empty_rows(draft, grad.dtype, (0,)), sums)


_launch = launcher("dropout_add_norm_backward", _plan)


def _run(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    as_read = call._replace(moments=packed(call.moments), weight=packed(call.weight))
    if fits_kernel(call.grad) and (results := _launch(None, *as_read)):
        return results
    grad_input, grad_residual, sums = _fake(*call)
    sums.zero_()
    for slab, first in slabs(call.grad, call.strides, call.start, whole_rows=True):
        tensors = {name: part(getattr(call, name), slab) for name in ("grad", "grad_total", "total", "moments")}
        grad_input[slab], slab_residual, slab_sums = _formula(*call._replace(start=first, **tensors))  # type: ignore[arg-type]
        sums += slab_sums
        if call.residual_dtype:
            grad_residual[slab] = slab_residual
    return grad_input, grad_residual, sums


DROPOUT_ADD_NORM_BACKWARD = Operator(
    "dropout_add_norm_backward(Tensor grad, Tensor? grad_total, Tensor total, Tensor moments, Tensor weight, "
    f"float eps, bool centred, ScalarType? residual_dtype, int sums, {MASK_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run,
    _fake,
    _formula,
)


class Gradients(NamedTuple):
    """Of one call's input, residual, weight, bias and input_bias, by way of the backward op."""

    eps: float
    centred: bool
    input_dtype: torch.dtype
    residual_dtype: torch.dtype | None  # None if the residual needs no gradient
    needed: tuple[bool, ...]
    placement: Placement

    @property
    def sums(self) -> int:
        return 3 if self.needed[4] else 2 if self.needed[3] else 1

    def __call__(self, grad: Optional, grad_total: Optional, *saved: Any) -> list[Optional]:
        total, moments, weight, key = saved
        if grad is None:
            grad = torch.zeros_like(total, dtype=self.input_dtype)
        elif grad.dtype != self.input_dtype:
            grad = wide_sum(grad)  # The op gives the input's gradient in this one's dtype.
        settings = self.eps, self.centred, self.residual_dtype, self.sums
        grad_input, grad_residual, sums = DROPOUT_ADD_NORM_BACKWARD(
            grad, grad_total, total, moments, weight, *settings, key, *self.placement
        )
        per_column = [sums[at] if needed else None for at, needed in enumerate(self.needed[2:])]
        return [grad_input if self.needed[0] else None, grad_residual if self.needed[1] else None, *per_column]
