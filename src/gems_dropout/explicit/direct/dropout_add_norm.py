"""The direct call of `dropout_add_norm`."""

import functools
from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.explicit.direct.calls import Direct
from gems_dropout.explicit.dropout_add_norm import total_dtype
from gems_dropout.explicit.norm_backward import Gradients, fits_kernel
from gems_dropout.explicit.operands import fit_kernels
from gems_dropout.ops import dropout_add_norm as planners
from gems_dropout.ops.rowwise import RowMask, Spec, are_packed, empty_rows, given_mask, needing_grad, sum_columns
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Declined, Derivative, Draft, Plan, TensorSpec
from gems_dropout.tiling.strides import row_major


def plan_backward(
    gradients: Gradients, inputs: tuple[Spec, ...], mask: RowMask, draft: Draft, *tensors: Any
) -> Plan | Declined:
    grad, grad_total, total, moments, weight, held = tensors
    if grad is None or not are_packed(moments, weight):
        return Declined()
    grad_input, grad_residual, partial_sums = planners.backward(
        draft,
        mask.again(held),
        grad,
        grad_total=grad_total,
        total=total,
        moments=moments,
        weight=weight,
        centred=gradients.centred,
        input_dtype=gradients.input_dtype,
        residual_dtype=gradients.residual_dtype,
        sums=gradients.sums,
    )
    per_column = [each and empty_rows(draft, each.dtype, each.shape) for each in inputs[2:]]
    if any(per_column):
        sum_columns(draft, partial_sums, per_column[: gradients.sums])
    return draft.finish(inputs[0] and grad_input, grad_residual, *per_column)


class _Call(NamedTuple):
    residual: Any
    weight: Any
    bias: Any
    input_bias: Any
    norm: str
    eps: float
    prenorm: bool
    residual_in_fp32: bool
    out_dtype: torch.dtype | None

    def fits(self, input: torch.Tensor) -> bool:
        arguments.check_norm(input, *self[:4], norm=self.norm, eps=self.eps, out_dtype=self.out_dtype)
        return (
            self.weight is not None
            and fits_kernel(input)
            and arithmetic_type(self.out_dtype or input.dtype) == arithmetic_type(input.dtype)
            and fit_kernels(input, *self[:4])
        )

    def plan(self, draft: Draft, input: TensorSpec, key: Any, p: float) -> Plan:
        inputs, strides, centred = needing_grad(input, *self[:4]), row_major(input.shape), self.norm == "layer"
        mask = given_mask(draft, input.shape, key, p, strides, start=0, is_needed_again=any(inputs))
        output, total, moments = planners.forward(
            draft,
            mask,
            input,
            self.residual,
            planners.Parameters(self.weight, self.bias, self.input_bias),
            eps=float(self.eps),
            centred=centred,
            output_dtype=self.out_dtype or input.dtype,
            total_dtype=total_dtype(input, self.residual, self.residual_in_fp32)
            if self.prenorm or any(inputs)
            else None,
            shrinks=not self.prenorm,
        )
        results = (output, total) if self.prenorm else (output,)
        if not (any(inputs) and total):
            return draft.finish(*results)
        gradients = Gradients(
            eps=float(self.eps),
            centred=centred,
            input_dtype=input.dtype,
            residual_dtype=inputs[1] and inputs[1].dtype,
            needed=tuple(map(bool, inputs)),
            placement=(p, strides, 0),
        )
        derivative = Derivative(
            inputs,
            outputs=(output, total),  # A second derivative flows through the saved sum.
            saved=(total, moments, self.weight, mask.held),
            plan=functools.partial(plan_backward, gradients, inputs, mask),
            formula=lambda draw, *tensors: gradients(*tensors),
        )
        return draft.finish(*results, derivative=derivative)


DIRECT_DROPOUT_ADD_NORM = Direct("dropout_add_norm", _Call, tensors=4)
