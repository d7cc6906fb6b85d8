"""`gems_dropout::fused_dropout` and its backward. An empty `activation` means none."""

from typing import Any

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.rows import MASK_SCHEMA, column_sums, dropped, empty_if, row_mask, wide_sum
from gems_dropout.explicit.slabs import part, slabs
from gems_dropout.ops import fused_dropout as kernels
from gems_dropout.ops.activations import ACTIVATIONS
from gems_dropout.ops.rowwise import Optional
from gems_dropout.runtime.device import is_served
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.torch_private import applier, hidden_from_dynamo


def _fake(input: torch.Tensor, bias: Optional, residual: Optional, *_: Any) -> torch.Tensor:
    return empty_if(True, input, input.dtype if residual is None else residual.dtype)


def _formula(input: torch.Tensor, bias: Optional, residual: Optional, activation: str, *mask: Any) -> torch.Tensor:
    hidden = wide_sum(input, bias)
    hidden = dropped(ACTIVATIONS[activation].value(hidden) if activation else hidden, *mask)
    return wide_sum(hidden, residual).to(input.dtype if residual is None else residual.dtype)


def _run(input: torch.Tensor, bias: Optional, residual: Optional, activation: str, *mask: Any) -> torch.Tensor:
    output = _fake(input, bias, residual)
    if is_served(input) and input.numel():
        kernels.forward(output, input, bias, residual, row_mask(*mask), activation)
        return output
    key, p, strides, start = mask
    for slab, first in slabs(input, strides, start, whole_rows=True):
        output[slab] = _formula(input[slab], bias, part(residual, slab), activation, key, p, strides, first)
    return output


def _backward_fake(
    grad: torch.Tensor, input: Optional, bias: Optional, activation: str, dtype: torch.dtype, sum_columns: bool, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return empty_if(True, grad, dtype), empty_if(sum_columns, grad, arithmetic_type(dtype), grad.shape[-1:])


def _backward_formula(
    grad: torch.Tensor,
    input: Optional,
    bias: Optional,
    activation: str,
    dtype: torch.dtype,
    sum_columns: bool,
    *mask: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    grad = wide_sum(grad)
    if input is not None:
        grad = grad * ACTIVATIONS[activation].slope(wide_sum(input, bias))
    grad = dropped(grad, *mask)
    return grad.to(dtype), column_sums(grad) if sum_columns else grad.new_empty(0)


def _backward_run(
    grad: torch.Tensor,
    input: Optional,
    bias: Optional,
    activation: str,
    dtype: torch.dtype,
    sum_columns: bool,
    *mask: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    grad_input, grad_bias = _backward_fake(grad, input, bias, activation, dtype, sum_columns)
    if is_served(grad) and grad.numel():
        kernels.backward(grad_input, grad_bias if sum_columns else None, grad, input, bias, row_mask(*mask), activation)
        return grad_input, grad_bias
    key, p, strides, start = mask
    grad_bias.zero_()
    for slab, first in slabs(grad, strides, start, whole_rows=True):
        grad_input[slab], sums = _backward_formula(
            grad[slab], part(input, slab), bias, activation, dtype, sum_columns, key, p, strides, first
        )
        grad_bias += sums
    return grad_input, grad_bias


class _FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> torch.Tensor:
        input, bias, _, ctx.activation, key, *ctx.settings = arguments
        ctx.save_for_backward(key, *((input, bias) if ctx.activation else (None, None)))
        ctx.dtype = input.dtype
        return compute(*arguments)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Optional, ...]:
        key, input, bias = ctx.saved_tensors
        needs_bias, needs_residual = ctx.needs_input_grad[2:4]
        grad_input, grad_bias = FUSED_DROPOUT_BACKWARD(
            grad, input, bias, ctx.activation, ctx.dtype, needs_bias, key, *ctx.settings
        )
        return None, grad_input, grad_bias if needs_bias else None, grad if needs_residual else None, *[None] * 5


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
