"""The direct call of `fused_dropout`."""

from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.explicit.direct.calls import Direct
from gems_dropout.explicit.fused_dropout import Gradients
from gems_dropout.explicit.operands import fit_kernels
from gems_dropout.ops import fused_dropout as planners
from gems_dropout.ops.rowwise import Spec, are_packed, given_mask, needing_grad
from gems_dropout.runtime.plan import Declined, Derivative, Draft, Plan, TensorSpec
from gems_dropout.tiling.strides import row_major


class _Call(NamedTuple):
    bias: Any
    residual: Any
    activation: Any

    def fits(self, input: torch.Tensor) -> bool:
        arguments.check_fused(input, *self)
        return fit_kernels(input, self.residual, self.bias)

    def plan(self, draft: Draft, input: TensorSpec, key: Any, p: float) -> Plan:
        bias, residual, activation = self.bias, self.residual, arguments.activation_named(self.activation)
        inputs, strides = needing_grad(input, bias, residual), row_major(input.shape)
        mask = given_mask(draft, input.shape, key, p, strides, start=0, is_needed_again=any(inputs))
        output = planners.forward(draft, mask, input, bias=bias, residual=residual, activation=activation)
        if not any(inputs):
            return draft.finish(output)
        gradients = Gradients(activation, input.dtype, tuple(map(bool, inputs)), placement=(p, strides, 0))

        def plan_backward(draft: Draft, grad: TensorSpec, key: Spec, input: Spec, bias: Spec) -> Plan | Declined:
            if not are_packed(bias):
                return Declined()
            grad_input, grad_bias = planners.backward(
                draft,
                mask.again(key),
                grad,
                input=input,
                bias=bias,
                activation=activation,
                input_dtype=gradients.input_dtype,
                bias_dtype=inputs[1] and inputs[1].dtype,
            )
            return draft.finish(inputs[0] and grad_input, grad_bias, inputs[2] and grad)

        saved = (mask.held, *((input, bias) if activation else (None, None)))
        derivative = Derivative(inputs, (output,), saved, plan_backward, lambda draw, *tensors: gradients(*tensors))
        return draft.finish(output, derivative=derivative)


DIRECT_FUSED_DROPOUT = Direct("fused_dropout", _Call, tensors=2)
