"""`gems_dropout::fused_dropout` and its backward. An empty `activation` means none."""

from typing import Any, NamedTuple

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.operands import Optional
from gems_dropout.explicit.rows import MASK_SCHEMA, Placement, column_sums, dropped, empty_if, packed, wide_sum
from gems_dropout.explicit.slabs import part, slabs
from gems_dropout.ops import fused_dropout as planners
from gems_dropout.ops.activations import SLOPES, activated
from gems_dropout.ops.rowwise import Spec, given_mask
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.planned import launcher
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo


def _fake(input: torch.Tensor, bias: Optional, residual: Optional, *_: Any) -> torch.Tensor:
    return empty_if(True, input, planners.output_dtype(input, residual))


def _formula(input: torch.Tensor, bias: Optional, residual: Optional, activation: str, *mask: Any) -> torch.Tensor:
    hidden = dropped(activated(wide_sum(input, bias), activation), *mask)
    return wide_sum(hidden, residual).to(planners.output_dtype(input, residual))


def _plan(draft: Draft, input: TensorSpec, bias: Spec, residual: Spec, activation: str, *mask: Any) -> Plan:
    rows = given_mask(draft, input.shape, *mask)
    return draft.finish(planners.forward(draft, rows, input, bias=bias, residual=residual, activation=activation))


_launch = launcher("fused_dropout", _plan)


def _run(input: torch.Tensor, bias: Optional, residual: Optional, activation: str, *mask: Any) -> torch.Tensor:
    if input.numel() and (output := _launch(None, input, packed(bias), residual, activation, *mask)) is not None:
        return output
    output, (key, p, strides, start) = _fake(input, bias, residual), mask
    for slab, first in slabs(input, strides, start, whole_rows=True):
        output[slab] = _formula(input[slab], bias, part(residual, slab), activation, key, p, strides, first)
    return output


class _Backward(NamedTuple):
    grad: Any
    input: Any  # This and the bias are None without an activation.
    bias: Any
    activation: str
    input_dtype: torch.dtype
    sum_columns: bool
    key: Any
    p: float
    strides: tuple[int, ...]
    start: int


def _backward_fake(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _Backward(*arguments)
    sums = empty_if(call.sum_columns, call.grad, arithmetic_type(call.input_dtype), call.grad.shape[-1:])
    return empty_if(True, call.grad, call.input_dtype), sums


def _backward_formula(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _Backward(*arguments)
    grad = wide_sum(call.grad)
    if call.input is not None:
        grad = grad * SLOPES[call.activation](wide_sum(call.input, call.bias))
    grad = dropped(grad, *call[-4:])
    return grad.to(call.input_dtype), column_sums(grad) if call.sum_columns else grad.new_empty(0)


def _backward_plan(draft: Draft, *arguments: Any) -> Plan:
    call = _Backward(*arguments)
    sums_dtype = arithmetic_type(call.input_dtype)
    grad_input, sums = planners.backward(
        draft,
        given_mask(draft, call.grad.shape, *call[-4:]),
        call.grad,
        input=call.input,
        bias=call.bias,
        activation=call.activation,
        input_dtype=call.input_dtype,
        bias_dtype=sums_dtype if call.sum_columns else None,
    )
    return draft.finish(grad_input, sums or draft.empty(sums_dtype, (0,), (1,)))


_launch_backward = launcher("fused_dropout_backward", _backward_plan)


def _backward_run(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call = _Backward(*arguments)
    if call.grad.numel() and (results := _launch_backward(None, *call._replace(bias=packed(call.bias)))):
        return results
    grad_input, grad_bias = _backward_fake(*call)
    grad_bias.zero_()
    for slab, first in slabs(call.grad, call.strides, call.start, whole_rows=True):
        rows = call._replace(grad=call.grad[slab], input=part(call.input, slab), start=first)
        grad_input[slab], sums = _backward_formula(*rows)
        grad_bias += sums
    return grad_input, grad_bias


class Gradients(NamedTuple):
    """Of one call's input, bias and residual, by way of the backward op."""

    activation: str
    input_dtype: torch.dtype
    needed: tuple[bool, ...]
    placement: Placement

    def __call__(self, grad: torch.Tensor, key: Optional, input: Optional, bias: Optional) -> list[Optional]:
        settings = self.activation, self.input_dtype, self.needed[1]
        gradients = *FUSED_DROPOUT_BACKWARD(grad, input, bias, *settings, key, *self.placement), grad
        return [gradient if needed else None for gradient, needed in zip(gradients, self.needed, strict=True)]


class _FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> torch.Tensor:
        input, bias, _, activation, key, p, strides, start = arguments
        ctx.save_for_backward(key, *((input, bias) if activation else (None, None)))
        ctx.gradients = Gradients(activation, input.dtype, ctx.needs_input_grad[1:4], (p, strides, start))
        return compute(*arguments)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Optional, ...]:
        return None, *ctx.gradients(grad, *ctx.saved_tensors), *[None] * 5


FUSED_DROPOUT = Operator(
    f"fused_dropout(Tensor input, Tensor? bias, Tensor? residual, str activation, {MASK_SCHEMA}) -> Tensor",
    _run,
    _fake,
    _formula,
    applier(_FusedDropout),
)
FUSED_DROPOUT_BACKWARD = Operator(
    "fused_dropout_backward(Tensor grad, Tensor? input, Tensor? bias, str activation, ScalarType input_dtype, "
    f"bool sum_columns, {MASK_SCHEMA}) -> (Tensor, Tensor)",
    _backward_run,
    _backward_fake,
    _backward_formula,
)
