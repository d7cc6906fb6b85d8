"""`linear(dropout(input))`, for a narrow output."""

from typing import Any

import torch

from gems_dropout.explicit.direct.dropout_linear import plan_differentiable
from gems_dropout.explicit.dropout_linear import plain_gradients
from gems_dropout.explicit.rows import column_sums, wide_sum
from gems_dropout.fusion.patterns.pattern import Around, Bias, Pattern
from gems_dropout.fusion.planning import Planning, Unfit, fused_kernel
from gems_dropout.fusion.steps import Dropout, Linear
from gems_dropout.ops.dropout_linear import MAX_RANK, Precision, takes_rank
from gems_dropout.ops.rowwise import Spec, are_packed, needing_grad
from gems_dropout.runtime.floats import arithmetic_type, autocast_type, uses_tf32
from gems_dropout.runtime.plan import Draw, Plan, TensorSpec
from gems_dropout.tiling.strides import preserved_strides


def _check(input: TensorSpec, weight: Any, bias: Spec) -> None:
    if not weight or weight.shape[1:] != input.shape[-1:] or not takes_rank(weight.shape[0]):
        raise Unfit(f"its Linear does not take the input to 1 to {MAX_RANK} outputs")
    if (bias and bias.shape != weight.shape[:1]) or not are_packed(weight, bias):
        raise Unfit("its Linear's parameters are not packed rows")


def _plan(planning: Planning, input: TensorSpec, weight: Any, bias: Spec, alias: Spec, *settings: Any) -> Plan:
    dropped_dtype, autocast, tf32 = settings
    _check(input, weight, bias)
    dtypes = {dropped_dtype, weight.dtype, (bias or weight).dtype}
    if len({arithmetic_type(each) for each in (input.dtype, *dtypes)}) > 1 or (len(dtypes) > 1 and not autocast):
        raise Unfit("the dtypes of its input and its Linear do not go together")
    dropped, inputs = input, needing_grad(input, weight, bias)
    if dropped_dtype != input.dtype:
        dropped = TensorSpec(input.slot, dropped_dtype, input.shape, preserved_strides(input.shape, input.strides))
    stock = planning.draw(dropped, is_needed_again=any(inputs))

    def formula(draw: Draw, grad: Any, *tensors: Any) -> list[torch.Tensor | None]:
        *addends, input, weight, held = tensors
        addend = addends[0] if addends else None
        if grad is None:
            return [addend, None, None]
        grad_input, grad_weight = plain_gradients(grad, input, weight, stock.dropper(draw, grad.device, held))
        gradients = wide_sum(grad_input, addend), grad_weight, column_sums(wide_sum(grad))
        return [gradient if needed else None for gradient, needed in zip(gradients, inputs, strict=True)]

    precision = Precision(autocast or dropped_dtype, tf32)
    return plan_differentiable(
        planning.draft, stock.rows, (input, weight, bias), precision, formula=formula, alias=alias
    )


_kernel = fused_kernel("dropout, linear", _plan)


def drop_into(linear: Linear, input: torch.Tensor, p: float, *, dtype: torch.dtype, alias: Any = None) -> Any:
    """`linear(dropout(input.to(dtype)))`, with an `alias` as `plan_differentiable` takes it."""
    autocast = autocast_type(input)
    return _kernel(p, input, *linear, alias, dtype, autocast, uses_tf32(autocast or dtype))


def _run(input: torch.Tensor, around: Around, dropout: Dropout, linear: Linear) -> Any:
    return drop_into(linear, input, dropout.p, dtype=input.dtype)


def _is_narrow(dropout: Dropout, linear: Linear) -> bool:
    weight = linear.weight
    return isinstance(weight, torch.Tensor) and not torch.nn.parameter.is_lazy(weight) and takes_rank(len(weight))


LINEAR = Pattern("dropout, linear", (Dropout, Linear), _run, _is_narrow, Bias.IGNORED, saves_input=True)
