"""`gems_dropout::dropout_add_norm`.

The op returns the output, the sum before the norm (`total`), and each row's mean and inverse deviation (`moments`).
The last two are placeholders unless `keep_total` is set. Its twin `dropout_add_norm_for_backward` gives a `total`
that only the backward op can read, since rows that fp16 cannot hold are shrunk.
"""

import functools
import math
from typing import Any, NamedTuple

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.norm_backward import Gradients, Results, fits_kernel, normalise, scaled_rows
from gems_dropout.explicit.operands import Optional
from gems_dropout.explicit.rows import MASK_SCHEMA, dropped, empty_if, packed, wide_sum
from gems_dropout.explicit.slabs import part, slabs
from gems_dropout.ops import dropout_add_norm as planners
from gems_dropout.ops.fused_dropout import output_dtype
from gems_dropout.ops.kernels.dropout_add_norm import FP16_LIMIT, SHRINKAGE
from gems_dropout.ops.rowwise import empty_rows, given_mask
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.planned import launcher
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo


class Forward(NamedTuple):
    input: Any
    residual: Any
    weight: Any
    bias: Any
    input_bias: Any
    eps: float
    centred: bool
    total_dtype: torch.dtype
    keep_total: bool
    key: Any
    p: float
    strides: tuple[int, ...]
    start: int


def total_dtype(input: Any, residual: Any, residual_in_fp32: bool) -> torch.dtype:
    dtype = output_dtype(input, residual)
    return arithmetic_type(dtype) if residual_in_fp32 else dtype


def _fake(*arguments: Any) -> Results:
    call = Forward(*arguments)
    input = call.input
    moments = empty_if(call.keep_total, input, arithmetic_type(input.dtype), (*input.shape[:-1], 2))
    return empty_if(True, input, input.dtype), empty_if(call.keep_total, input, call.total_dtype), moments


def _formula(*arguments: Any, shrinks: bool = False) -> Results:
    call = Forward(*arguments)
    total = wide_sum(dropped(wide_sum(call.input, call.input_bias), *call[-4:]), call.residual)
    normed, mean, inverse_deviation = normalise(total, call.eps, call.centred)
    output = wide_sum(normed * call.weight, call.bias).to(call.input.dtype)
    if not call.keep_total:
        return output, total.new_empty(0, dtype=call.total_dtype), total.new_empty(0)
    if shrinks:
        is_large = mean.abs() + math.sqrt(total.shape[-1]) / inverse_deviation > FP16_LIMIT.value
        total = scaled_rows(total, is_large, 1 / SHRINKAGE.value)
        inverse_deviation = torch.where(is_large, -inverse_deviation, inverse_deviation)
    return output, total.to(call.total_dtype), torch.cat([mean, inverse_deviation], -1).detach()


def _plan(draft: Draft, shrinks: bool, *arguments: Any) -> Plan:
    call = Forward(*arguments)
    input = call.input
    output, total, moments = planners.forward(
        draft,
        given_mask(draft, input.shape, *call[-4:]),
        input,
        call.residual,
        planners.Parameters(call.weight, call.bias, call.input_bias),
        eps=call.eps,
        centred=call.centred,
        output_dtype=input.dtype,
        total_dtype=call.total_dtype if call.keep_total else None,
        shrinks=shrinks,
    )
    total = total or empty_rows(draft, call.total_dtype, (0,))
    return draft.finish(output, total, moments or empty_rows(draft, arithmetic_type(input.dtype), (0,)))


_launch = launcher("dropout_add_norm", _plan)


def _run(*arguments: Any, shrinks: bool = False) -> Results:
    call = Forward(*arguments)
    as_read = call._replace(weight=packed(call.weight), bias=packed(call.bias), input_bias=packed(call.input_bias))
    if fits_kernel(call.input) and (results := _launch(None, shrinks, *as_read)):
        return results
    output, total, moments = _fake(*call)
    for slab, first in slabs(call.input, call.strides, call.start, whole_rows=True):
        rows = call._replace(input=call.input[slab], residual=part(call.residual, slab), start=first)
        output[slab], *kept = _formula(*rows, shrinks=shrinks)
        if call.keep_total:
            total[slab], moments[slab] = kept
    return output, total, moments


class _DropoutAddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> Results:
        call, needed = Forward(*arguments), ctx.needs_input_grad[1:6]
        output, total, moments = compute(*call)
        ctx.save_for_backward(total, moments, call.weight, call.key)
        ctx.mark_non_differentiable(moments)
        ctx.set_materialize_grads(False)
        ctx.gradients = Gradients(
            eps=call.eps,
            centred=call.centred,
            input_dtype=call.input.dtype,
            residual_dtype=call.residual.dtype if needed[1] else None,
            needed=needed,
            placement=(call.p, call.strides, call.start),
        )
        return output, total, moments

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Optional, grad_total: Optional, _: None) -> tuple[Optional, ...]:
        return None, *ctx.gradients(grad, grad_total, *ctx.saved_tensors), *[None] * (len(Forward._fields) - 5)


_apply = applier(_DropoutAddNorm)


def _differentiate(compute: Any, *arguments: Any) -> Results:
    call = Forward(*arguments)
    if call.keep_total:
        return _apply(compute, *call)
    compute = _FOR_BACKWARD if call.total_dtype == torch.float16 else compute
    output, total, moments = _apply(compute, *call._replace(keep_total=True))
    return output, total.new_empty(0), moments.new_empty(0)


_SIGNATURE = (
    "(Tensor input, Tensor? residual, Tensor weight, Tensor? bias, Tensor? input_bias, float eps, "
    f"bool centred, ScalarType total_dtype, bool keep_total, {MASK_SCHEMA}) -> (Tensor, Tensor, Tensor)"
)
DROPOUT_ADD_NORM = Operator(f"dropout_add_norm{_SIGNATURE}", _run, _fake, _formula, _differentiate)
_FOR_BACKWARD = Operator(
    f"dropout_add_norm_for_backward{_SIGNATURE}",
    functools.partial(_run, shrinks=True),
    _fake,
    functools.partial(_formula, shrinks=True),
    _apply,
)
