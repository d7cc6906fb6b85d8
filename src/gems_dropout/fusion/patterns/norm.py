"""`norm(dropout(input) + residual)`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from gems_dropout.explicit.direct.dropout_add_norm import plan_backward
from gems_dropout.explicit.norm_backward import Gradients
from gems_dropout.explicit.rows import column_sums, wide_sum
from gems_dropout.fusion.patterns.pattern import Around, Bias, Pattern
from gems_dropout.fusion.patterns.residual import sum_strides
from gems_dropout.fusion.planning import Planning, Unfit, fused_kernel
from gems_dropout.fusion.steps import Add, Dropout, Norm
from gems_dropout.ops import dropout_add_norm as planners
from gems_dropout.ops.fused_dropout import output_dtype
from gems_dropout.ops.rowwise import Spec, are_packed, needing_grad
from gems_dropout.runtime.floats import arithmetic_type, autocast_type
from gems_dropout.runtime.plan import Derivative, Draw, Plan, TensorSpec
from gems_dropout.tiling.strides import is_dense, row_major


@functools.lru_cache(maxsize=256)
def _stocks_dtype(
    device: torch.device, centred: bool, autocast: Any, *dtypes: torch.dtype | None
) -> torch.dtype | None:
    """For the dtypes of sum, weight and bias. Stock is asked, since its rules vary by device and release."""
    tensors: list[Any] = [each and torch.ones(1, dtype=each, device=device) for each in dtypes]
    total, weight, bias = tensors
    try:
        return (F.layer_norm(total, (1,), weight, bias) if centred else F.rms_norm(total, (1,), weight)).dtype
    except RuntimeError:
        return None


def _check(input: TensorSpec, add: Add, norm: Norm) -> None:
    strides, width = sum_strides(input, add), input.shape[-1]
    if norm.shape != (width,) or width > planners.MAX_ROW:
        raise Unfit(f"its norm is not over the last dimension alone, or that is wider than {planners.MAX_ROW}")
    if any(each and each.shape != (width,) for each in (norm.weight, norm.bias)) or not are_packed(*norm[2:4]):
        raise Unfit("its norm's parameters are not packed rows")
    if not isinstance(norm.eps, float | int) and (norm.centred or norm.eps is not None):
        raise Unfit("its norm's eps is no number")
    if not norm.centred and not is_dense(input.shape, strides, range(len(strides))):
        raise Unfit("its sum is not row-major, which RMSNorm's result would follow")


def _plan(planning: Planning, input: TensorSpec, input_bias: Spec, ones: Any, autocast: Any, *fields: Any) -> Plan:
    draft, add, norm = planning.draft, Add(*fields[:3]), Norm(*fields[3:])
    _check(input, add, norm)
    if not are_packed(input_bias):
        raise Unfit("its Linear's bias is not packed")
    total_dtype, weight = output_dtype(input, add.residual), norm.weight or ones
    dtypes = total_dtype, *[each and each.dtype for each in (norm.weight, norm.bias)]
    dtype = _stocks_dtype(planning.device, norm.centred, autocast, *dtypes)
    if dtype is None or {arithmetic_type(each) for each in (dtype, *dtypes) if each} != {arithmetic_type(input.dtype)}:
        raise Unfit("the dtypes of its sum and its norm do not go together")
    eps = torch.finfo(arithmetic_type(total_dtype)).eps if norm.eps is None else float(norm.eps)
    inputs = needing_grad(input, add.residual, weight, norm.bias, input_bias)
    stock = planning.draw(input, is_needed_again=any(inputs))
    output, total, moments = planners.forward(
        draft,
        stock.rows,
        input,
        add.residual,
        planners.Parameters(weight, norm.bias, input_bias),
        eps=eps,
        centred=norm.centred,
        output_dtype=dtype,
        total_dtype=total_dtype,  # Also without gradients, so that both passes of a checkpoint round alike.
        shrinks=True,
    )
    if not (any(inputs) and total):
        return draft.finish(output)
    gradients = Gradients(
        eps=eps,
        centred=norm.centred,
        input_dtype=input.dtype,
        residual_dtype=inputs[1] and inputs[1].dtype,
        needed=tuple(map(bool, inputs)),
        placement=(0.0, row_major(input.shape), 0),
    )

    def formula(draw: Draw, *tensors: Any) -> list[torch.Tensor | None]:
        *unmasked, held = tensors
        grad_sum, *others, _ = gradients._replace(needed=(True, *gradients.needed[1:4], False))(*unmasked, None)
        assert grad_sum is not None
        grad = stock.dropper(draw, grad_sum.device, held)(wide_sum(grad_sum))
        return [grad if inputs[0] else None, *others, column_sums(grad) if inputs[4] else None]

    derivative = Derivative(
        inputs,
        outputs=(output, total),  # A second derivative flows through the saved sum.
        saved=(total, moments, weight, stock.rows.held),
        plan=functools.partial(plan_backward, gradients, inputs, stock.rows),
        formula=formula,
    )
    return draft.finish(output, derivative=derivative)


_kernel = fused_kernel("dropout, residual, norm", _plan)


def _run(input: torch.Tensor, around: Around, dropout: Dropout, add: Add, norm: Norm) -> Any:
    ones = input.new_ones(input.shape[-1:]) if norm.weight is None else None
    shape = norm.shape if type(norm.shape) is tuple or not isinstance(norm.shape, Sequence) else tuple(norm.shape)
    return _kernel(dropout.p, input, around.bias, ones, autocast_type(input), *add, norm.centred, shape, *norm[2:])


def _fits(dropout: Dropout, add: Add, norm: Norm) -> bool:
    return not isinstance(norm.shape, tuple | list) or (len(norm.shape) == 1 and norm.shape[0] <= planners.MAX_ROW)


NORM = Pattern("dropout, residual, norm", (Dropout, Add, Norm), _run, _fits, Bias.ADDED)
