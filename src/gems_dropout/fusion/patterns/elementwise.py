"""Plans `fused_dropout`'s kernels on stock's mask, for tensors in any order of dimensions."""

from typing import Any

import torch

from gems_dropout.explicit.rows import column_sums, wide_sum
from gems_dropout.fusion.planning import Planning
from gems_dropout.ops import fused_dropout as planners
from gems_dropout.ops.activations import SLOPES
from gems_dropout.ops.rowwise import RowMask, Spec, needing_grad
from gems_dropout.rng.mask import State
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Ints, Plan, TensorSpec
from gems_dropout.tiling.rows import as_rows
from gems_dropout.tiling.strides import dense_strides, memory_order


def _in_order(order: Ints, mask: RowMask, first: TensorSpec, second: Spec, *, keeps_columns: bool = False) -> tuple:
    """The mask and the tensors as the kernels must see them to write a result whose dimensions lie in `order`."""
    pattern: Any = mask.pattern
    all_strides = pattern.strides, first.strides, (second or first).strides
    shape, (of_mask, *of_tensors) = as_rows(first.shape, all_strides, order, keeps_columns=keeps_columns)
    tensors = [
        each and each._replace(shape=shape, strides=strides)
        for each, strides in zip((first, second), of_tensors, strict=True)
    ]
    return mask._replace(pattern=pattern._replace(strides=of_mask)), *tensors


def plan_elementwise(
    planning: Planning,
    operands: tuple[TensorSpec, Spec, Spec],
    *,
    dropped: TensorSpec,
    output_strides: Ints,
    activation: str = "",
    saves_output: bool = False,
) -> Plan:
    """For input, bias and residual. The bias only gets its gradient: see `Bias.SUMMED`."""
    draft, (input, bias, residual), inputs = planning.draft, operands, needing_grad(*operands)
    stock = planning.draw(dropped, is_needed_again=any(inputs) and not saves_output)
    mask, rows, residual_rows = _in_order(memory_order(output_strides), stock.rows, input, residual)
    output = planners.forward(draft, mask, rows, bias=None, residual=residual_rows, activation=activation)
    output = draft.relaid(output, input.shape, output_strides)
    if not any(inputs):
        return draft.finish(output)
    order = tuple(range(len(input.shape))) if inputs[1] else memory_order(input.strides)

    def plan_backward(draft: Draft, grad: TensorSpec, held: Spec, hidden: Spec, bias: Spec) -> Plan:
        if not any(inputs[:2]):
            return draft.finish(None, None, grad)
        mask = stock.rows._replace(state=State()) if saves_output else stock.rows.again(held)
        mask, grad_rows, hidden = _in_order(order, mask, grad, hidden, keeps_columns=bool(inputs[1]))
        grad_input, grad_bias = planners.backward(
            draft,
            mask,
            grad_rows,
            input=hidden,
            bias=None,
            activation=activation,
            input_dtype=input.dtype,
            bias_dtype=inputs[1] and inputs[1].dtype,
        )
        grad_input = draft.relaid(grad_input, input.shape, dense_strides(input.shape, order))
        return draft.finish(inputs[0] and grad_input, grad_bias, inputs[2] and grad)

    def formula(draw: Draw, grad: torch.Tensor, held: Any, hidden: Any, bias: Any) -> list[torch.Tensor | None]:
        inner = wide_sum(grad)
        inner = inner * stock.scale if saves_output else stock.dropper(draw, grad.device, held)(inner)
        if activation:
            # The input has no history of its bias, which a second derivative needs.
            inner = inner * SLOPES[activation](wide_sum(hidden, None if bias is None else bias - bias.detach()))
        gradients = inner.to(input.dtype), column_sums(inner), grad
        return [gradient if needed else None for gradient, needed in zip(gradients, inputs, strict=True)]

    for_slope = (output, None) if saves_output else (input, bias) if activation else (None, None)
    saved = (stock.rows.held, *for_slope)
    return draft.finish(output, derivative=Derivative(inputs, (output,), saved, plan_backward, formula))
