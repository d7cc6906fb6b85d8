"""Plans the layer as `dropout_linear` and some products. Those of the base come last, and add to what is there.

A large product hides the reading of its addend, which a small one would not.
"""

from gems_dropout.ops.common.matrices import copy_into, matrix, sum_rows, transposed, vector
from gems_dropout.ops.common.products import Product, factor_type, multiply
from gems_dropout.ops.common.rowwise import Spec, empty_rows
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall
from gems_dropout.ops.fused.dropout_linear.planners import project, project_back
from gems_dropout.ops.fused.lora_linear.formulas import COPIED, LoraBackward, LoraCall
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, TensorSpec


def forward(
    draft: Draft, mask: Mask, call: LoraCall[TensorSpec], output: TensorSpec, hidden: TensorSpec, *copies: Spec
) -> None:
    for name, copy in zip(COPIED, copies, strict=True):
        if copy:
            copy_into(draft, copy, getattr(call, name))
    call = call.as_taken(copies)
    project(draft, mask, LinearCall(call.input, call.down, None, call.dtype, call.tf32), hidden)
    draft.end_saving()

    total, up = matrix(draft, output), transposed(matrix(draft, call.up))
    addend = matrix(draft, call.addend) if call.addend else call.bias and vector(draft, call.bias, total.dtype)
    multiply(draft, total, Product(matrix(draft, hidden), up, call.scaling, addend, call.tf32))
    if call.weight:
        weight = transposed(matrix(draft, call.weight))
        multiply(draft, total, Product(matrix(draft, call.input), weight, addend=total))


def backward(draft: Draft, mask: Mask, call: LoraBackward[TensorSpec], *results: Spec) -> None:
    if call.grad_hidden or any(call.gradients_of_copies):
        raise Declined("only the formula takes a second derivative")
    grad_input, grad_down, grad_up, grad_weight, grad_bias = results
    grad, dtype = matrix(draft, call.grad), call.down.dtype
    grad_update = matrix(draft, grad, factor_type(draft.chip, grad.dtype, dtype))
    if grad_up and call.hidden:
        hidden = matrix(draft, call.hidden)
        multiply(draft, grad_up, Product(transposed(grad_update), hidden, call.scaling, tf32=call.tf32))

    is_cast = grad_input and call.weight and grad_input.dtype != grad.dtype
    total = empty_rows(draft, grad.dtype, tuple(call.mask_shape)) if is_cast else grad_input
    if total or grad_down:
        grad_hidden, up = empty_rows(draft, dtype, (*call.mask_shape[:-1], call.down.shape[0])), matrix(draft, call.up)
        multiply(draft, matrix(draft, grad_hidden), Product(grad_update, up, call.scaling, tf32=call.tf32))
        input = call.input if grad_down else None
        projection = LinearBackward(grad_hidden, input, call.down, total and total.dtype, False, call.tf32)
        project_back(draft, mask, projection, total, grad_down, None)
    if total and call.weight:
        rows = matrix(draft, total)
        multiply(draft, rows, Product(grad, matrix(draft, call.weight), addend=rows))
    if grad_input and total and is_cast:
        copy_into(draft, grad_input, total)

    if grad_weight and call.input:
        multiply(draft, grad_weight, Product(transposed(grad), matrix(draft, call.input)))
    if grad_bias:
        sum_rows(draft, grad_bias, grad)
