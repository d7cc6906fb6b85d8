"""`gems_dropout::dropout_add_norm` and its backward.

The op returns the output, the sum before the norm (`total`), and each row's mean and inverse deviation (`moments`).
The last two are placeholders unless `keep_total` is set.
"""

from typing import Any, NamedTuple

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.rows import MASK_SCHEMA, column_sums, dropped, empty_if, row_mask, wide_sum
from gems_dropout.explicit.slabs import part, slabs
from gems_dropout.ops import dropout_add_norm as kernels
from gems_dropout.ops.rowwise import Optional
from gems_dropout.runtime.device import is_served
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class _Forward(NamedTuple):
    input: torch.Tensor
    residual: Optional
    weight: torch.Tensor
    bias: Optional
    input_bias: Optional
    eps: float
    centred: bool
    total_dtype: torch.dtype
    keep_total: bool
    key: Optional
    p: float
    strides: tuple[int, ...]
    start: int


class _Backward(NamedTuple):
    grad: torch.Tensor
    grad_total: Optional
    total: torch.Tensor
    moments: torch.Tensor
    weight: torch.Tensor
    eps: float
    centred: bool
    residual_dtype: torch.dtype | None  # None if the residual needs no gradient
    sums: int  # how many of the gradients of weight, bias and input_bias are needed
    key: Optional
    p: float
    strides: tuple[int, ...]
    start: int


def _fits_kernel(tensor: torch.Tensor) -> bool:
    return is_served(tensor) and tensor.numel() > 0 and tensor.shape[-1] <= kernels.MAX_ROW


def _normalise(total: torch.Tensor, eps: float, centred: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The normalised rows, their means and their inverse deviations."""
    mean = total.mean(-1, keepdim=True) if centred else total.new_zeros((*total.shape[:-1], 1))
    total = total - mean
    inverse_deviation = (total.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal()
    return total * inverse_deviation, mean, inverse_deviation


def _fake(*arguments: Any) -> Results:
    call = _Forward(*arguments)
    input = call.input
    moments = empty_if(call.keep_total, input, arithmetic_type(input.dtype), (*input.shape[:-1], 2))
    return empty_if(True, input, input.dtype), empty_if(call.keep_total, input, call.total_dtype), moments


def _formula(*arguments: Any) -> Results:
    call = _Forward(*arguments)
    total = wide_sum(dropped(wide_sum(call.input, call.input_bias), *call[-4:]), call.residual)
    normed, *moments = _normalise(total, call.eps, call.centred)
    output = wide_sum(normed * call.weight, call.bias).to(call.input.dtype)
    if not call.keep_total:
        return output, total.new_empty(0, dtype=call.total_dtype), total.new_empty(0)
    return output, total.to(call.total_dtype), torch.cat(moments, -1).detach()


def _run(*arguments: Any) -> Results:
    call = _Forward(*arguments)
    output, total, moments = results = _fake(*call)
    if _fits_kernel(call.input):
        kernels.forward(
            results if call.keep_total else (output, None, None),
            call.input,
            call.residual,
            kernels.Parameters(call.weight, call.bias, call.input_bias),
            row_mask(*call[-4:]),
            call.eps,
            call.centred,
        )
        return results
    for slab, first in slabs(call.input, call.strides, call.start, whole_rows=True):
        output[slab], *kept = _formula(
            *call._replace(input=call.input[slab], residual=part(call.residual, slab), start=first)
        )
        if call.keep_total:
            total[slab], moments[slab] = kept
    return results


def _backward_fake(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    grad = call.grad
    grad_residual = empty_if(call.residual_dtype is not None, grad, call.residual_dtype or grad.dtype)
    return (empty_if(True, grad, grad.dtype), grad_residual, call.moments.new_empty((call.sums, grad.shape[-1])))


def _backward_formula(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    # From `total` and not the saved moments, which a second derivative would take for constants.
    normed, _, inverse_deviation = _normalise(wide_sum(call.total), call.eps, call.centred)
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


def _backward_run(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    grad_input, grad_residual, sums = _backward_fake(*call)
    if _fits_kernel(call.grad):
        results = (grad_input, grad_residual if call.residual_dtype else None, sums)
        saved = (call.total, call.moments, call.weight)
        kernels.backward(results, call.grad, call.grad_total, saved, row_mask(*call[-4:]), call.centred)
        return grad_input, grad_residual, sums
    sums.zero_()
    for slab, first in slabs(call.grad, call.strides, call.start, whole_rows=True):
        rows = call._replace(
            grad=call.grad[slab], grad_total=part(call.grad_total, slab), total=call.total[slab], start=first
        )
        grad_input[slab], slab_residual, slab_sums = _backward_formula(*rows)
        sums += slab_sums
        if call.residual_dtype:
            grad_residual[slab] = slab_residual
    return grad_input, grad_residual, sums


class _DropoutAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> Results:
        call = _Forward(*arguments)
        output, total, moments = compute(*call)
        ctx.save_for_backward(total, moments, call.weight, call.key)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        ctx.norm, ctx.mask = (call.eps, call.centred), (call.p, call.strides, call.start)
        ctx.dtypes = call.input.dtype, None if call.residual is None else call.residual.dtype
        return output, total, moments

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Optional, grad_total: Optional, _: None) -> tuple[Optional, ...]:
        total, moments, weight, key = ctx.saved_tensors
        needs, (input_dtype, residual_dtype) = ctx.needs_input_grad[1:], ctx.dtypes
        if grad is None:
            grad = torch.zeros_like(total, dtype=input_dtype)
        wanted = (residual_dtype if needs[1] else None, 3 if needs[4] else 2 if needs[3] else 1)
        grad_input, grad_residual, sums = DROPOUT_ADD_NORM_BACKWARD(
            grad, grad_total, total, moments, weight, *ctx.norm, *wanted, key, *ctx.mask
        )
        per_column = [sums[at] if needed else None for at, needed in enumerate(needs[2:5])]
        return None, grad_input, grad_residual if needs[1] else None, *per_column, *[None] * (len(needs) - 5)


_apply = applier(_DropoutAddNorm)


def _differentiate(compute: Any, *arguments: Any) -> Results:
    call = _Forward(*arguments)
    if call.keep_total:
        return _apply(compute, *call)
    output, total, moments = _apply(compute, *call._replace(keep_total=True))
    return output, total.new_empty(0), moments.new_empty(0)


DROPOUT_ADD_NORM = Operator(
    "dropout_add_norm(Tensor input, Tensor? residual, Tensor weight, Tensor? bias, Tensor? input_bias, float eps, "
    f"bool centred, ScalarType total_dtype, bool keep_total, {MASK_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _run,
    _fake,
    _formula,
    _differentiate,
)
DROPOUT_ADD_NORM_BACKWARD = Operator(
    "dropout_add_norm_backward(Tensor grad, Tensor? grad_total, Tensor total, Tensor moments, Tensor weight, "
    f"float eps, bool centred, ScalarType? residual_dtype, int sums, {MASK_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward_run,
    _backward_fake,
    _backward_formula,
)
