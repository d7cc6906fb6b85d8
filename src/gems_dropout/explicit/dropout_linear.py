"""`gems_dropout::dropout_linear` and its backward. `dtype` is that of the factors and of the output."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.operands import Optional
from gems_dropout.explicit.rows import MASK_SCHEMA, Placement, column_sums, dropped, empty_if, packed, wide_sum
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops import dropout_linear as planners
from gems_dropout.ops.dropout_linear import Precision
from gems_dropout.ops.rowwise import Spec, empty_rows, given_mask
from gems_dropout.runtime.floats import arithmetic_type, uses_tf32
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.planned import launcher
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo

Results = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _fake(input: torch.Tensor, weight: torch.Tensor, bias: Optional, dtype: torch.dtype, *_: Any) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], weight.shape[0]), dtype=dtype)


def _formula(input: torch.Tensor, weight: torch.Tensor, bias: Optional, dtype: torch.dtype, *mask: Any) -> torch.Tensor:
    hidden = dropped(wide_sum(input), *mask).to(dtype)
    return F.linear(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))


def _plan(draft: Draft, input: TensorSpec, weight: TensorSpec, bias: Spec, *rest: Any) -> Plan:
    dtype, tf32, *mask = rest
    rows = given_mask(draft, input.shape, *mask)
    return draft.finish(planners.forward(draft, rows, input, weight, bias, Precision(dtype, tf32)))


_launch = launcher("dropout_linear", _plan)


def _run(input: torch.Tensor, weight: torch.Tensor, bias: Optional, dtype: torch.dtype, *mask: Any) -> torch.Tensor:
    key, p, strides, start = mask
    if input.numel() and key is not None:
        output = _launch(None, input, packed(weight), packed(bias), dtype, uses_tf32(dtype), *mask)
        if output is not None:
            return output
    output = _fake(input, weight, bias, dtype)
    for slab, first in slabs(input, strides, start, whole_rows=True):
        output[slab] = _formula(input[slab], weight, bias, dtype, key, p, strides, first)
    return output


class _Backward(NamedTuple):
    grad: Any
    input: Any  # None if the weight needs no gradient
    weight: Any
    input_dtype: torch.dtype | None  # None if the input needs none
    sum_columns: bool
    key: Any
    p: float
    strides: tuple[int, ...]
    start: int

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.grad.shape[:-1], self.weight.shape[1]


def _backward_fake(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    grad, weight = call.grad, call.weight
    return (
        empty_if(call.input_dtype is not None, grad, call.input_dtype or grad.dtype, call.shape),
        empty_if(call.input is not None, grad, weight.dtype, weight.shape),
        empty_if(call.sum_columns, grad, arithmetic_type(grad.dtype), grad.shape[-1:]),
    )


def plain_gradients(grad: torch.Tensor, input: Optional, weight: torch.Tensor, drop: Any) -> tuple[Any, Optional]:
    """Of the input, and given that of the weight, in the arithmetic type. `drop` applies the mask."""
    grad = wide_sum(grad)
    grad_input = drop(wide_sum(grad @ weight.to(grad.dtype)))
    if input is None:
        return grad_input, None
    return grad_input, torch.tensordot(grad, drop(input.to(grad.dtype)), [list(range(grad.dim() - 1))] * 2)


def _backward_formula(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    grad, weight = call.grad, call.weight
    grad_input, grad_weight = plain_gradients(grad, call.input, weight, lambda value: dropped(value, *call[-4:]))
    return (
        grad_input.to(call.input_dtype) if call.input_dtype else grad.new_empty(0),
        weight.new_empty(0) if grad_weight is None else grad_weight.to(weight.dtype),
        column_sums(wide_sum(grad)) if call.sum_columns else wide_sum(grad.new_empty(0)),
    )


def _backward_plan(draft: Draft, tf32: bool, *arguments: Any) -> Plan:
    call = _Backward(*arguments)
    dtypes = call.grad.dtype, call.weight.dtype, arithmetic_type(call.grad.dtype)
    gradients = planners.backward(
        draft,
        given_mask(draft, call.shape, *call[-4:]),
        call.grad,
        input=call.input,
        weight=call.weight,
        precision=Precision(call.grad.dtype, tf32),
        input_dtype=call.input_dtype,
        bias_dtype=dtypes[2] if call.sum_columns else None,
    )
    return draft.finish(
        *[each or empty_rows(draft, dtype, (0,)) for each, dtype in zip(gradients, dtypes, strict=True)]
    )


_launch_backward = launcher("dropout_linear_backward", _backward_plan)


def _backward_run(*arguments: Any) -> Results:
    call = _Backward(*arguments)
    as_read = call._replace(weight=packed(call.weight))
    is_for_kernel = 0 not in call.shape and call.key is not None
    return (is_for_kernel and _launch_backward(None, uses_tf32(call.grad.dtype), *as_read)) or _backward_formula(*call)


class Gradients(NamedTuple):
    """Of one call's input, weight and bias, by way of the backward op."""

    input_dtype: torch.dtype
    needed: tuple[bool, ...]
    placement: Placement

    def __call__(self, grad: torch.Tensor, input: Optional, weight: torch.Tensor, key: Optional) -> list[Optional]:
        settings = self.input_dtype if self.needed[0] else None, self.needed[2]
        gradients = DROPOUT_LINEAR_BACKWARD(grad, input, weight, *settings, key, *self.placement)
        return [gradient if needed else None for gradient, needed in zip(gradients, self.needed, strict=True)]


class _DropoutLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> torch.Tensor:
        input, weight, _, _, key, p, strides, start = arguments
        ctx.gradients = Gradients(input.dtype, ctx.needs_input_grad[1:4], (p, strides, start))
        ctx.save_for_backward(input if ctx.gradients.needed[1] else None, weight, key)
        return compute(*arguments)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Optional, ...]:
        return None, *ctx.gradients(grad, *ctx.saved_tensors), *[None] * 5


DROPOUT_LINEAR = Operator(
    f"dropout_linear(Tensor input, Tensor weight, Tensor? bias, ScalarType dtype, {MASK_SCHEMA}) -> Tensor",
    _run,
    _fake,
    _formula,
    applier(_DropoutLinear),
)
DROPOUT_LINEAR_BACKWARD = Operator(
    "dropout_linear_backward(Tensor grad, Tensor? input, Tensor weight, ScalarType? input_dtype, bool sum_columns, "
    f"{MASK_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _backward_run,
    _backward_fake,
    _backward_formula,
)
