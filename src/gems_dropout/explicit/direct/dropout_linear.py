"""The direct call of `dropout_linear`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.explicit.direct.calls import Direct
from gems_dropout.explicit.dropout_linear import Gradients
from gems_dropout.ops import dropout_linear as planners
from gems_dropout.ops.dropout_linear import Precision, takes_rank
from gems_dropout.ops.rowwise import RowMask, Spec, are_packed, given_mask, needing_grad
from gems_dropout.runtime.plan import Declined, Derivative, Draft, Plan, TensorSpec
from gems_dropout.tiling.strides import row_major


def plan_differentiable(
    draft: Draft,
    mask: RowMask,
    operands: tuple[TensorSpec, TensorSpec, Spec],
    precision: Precision,
    *,
    formula: Callable[..., Any],
    alias: Spec = None,
) -> Plan:
    """For input, weight and bias. Whatever gradient reaches `alias`, the input detached, is added to the input's."""
    inputs, (input, weight, _) = needing_grad(*operands), operands
    output = planners.forward(draft, mask, *operands, precision)
    if not any(inputs):
        return draft.finish(output)

    def plan_backward(draft: Draft, grad: Spec, *tensors: Any) -> Plan | Declined:
        *addends, input, weight, held = tensors
        if grad is None or not are_packed(weight):
            return Declined()
        gradients = planners.backward(
            draft,
            mask.again(held),
            grad,
            input=input,
            weight=weight,
            addend=addends[0] if addends else None,
            precision=precision,
            input_dtype=inputs[0] and inputs[0].dtype,
            bias_dtype=inputs[2] and inputs[2].dtype,
        )
        return draft.finish(*gradients)

    outputs, saved = (output, alias) if alias else (output,), (inputs[1] and input, weight, mask.held)
    return draft.finish(output, derivative=Derivative(inputs, outputs, saved, plan_backward, formula))


class _Call(NamedTuple):
    weight: Any
    bias: Any
    dtype: torch.dtype
    tf32: bool

    def fits(self, input: torch.Tensor) -> bool:
        arguments.check_linear(input, self.weight, self.bias)
        return takes_rank(len(self.weight)) and all(each is None or each.is_contiguous() for each in self[:2])

    def plan(self, draft: Draft, input: TensorSpec, key: Any, p: float) -> Plan:
        operands, strides = (input, self.weight, self.bias), row_major(input.shape)
        needed = tuple(map(bool, needing_grad(*operands)))
        return plan_differentiable(
            draft,
            given_mask(draft, input.shape, key, p, strides, start=0, is_needed_again=any(needed)),
            operands,
            Precision(self.dtype, self.tf32),
            formula=lambda draw, *tensors: Gradients(input.dtype, needed, placement=(p, strides, 0))(*tensors),
        )


DIRECT_DROPOUT_LINEAR = Direct("dropout_linear", _Call, tensors=2)
