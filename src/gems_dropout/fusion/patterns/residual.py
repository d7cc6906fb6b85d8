"""`dropout(input) + residual`."""

from typing import Any

import torch

from gems_dropout.fusion.patterns.elementwise import plan_elementwise
from gems_dropout.fusion.patterns.pattern import Around, Pattern
from gems_dropout.fusion.planning import Planning, Unfit, fused_kernel
from gems_dropout.fusion.steps import Add, Dropout
from gems_dropout.ops.fused_dropout import output_dtype
from gems_dropout.ops.rowwise import Spec
from gems_dropout.runtime.plan import Ints, Plan, TensorSpec
from gems_dropout.tiling.strides import preserved_strides, product_strides


def sum_strides(input: TensorSpec, add: Add) -> Ints:
    """Those of stock's sum, for a residual that the kernels take."""
    residual, dropped = add.residual, preserved_strides(input.shape, input.strides)
    if not isinstance(residual, TensorSpec) or residual.shape != input.shape:
        raise Unfit("its residual does not have the shape of the dropout's input")
    if output_dtype(input, residual) != input.dtype and (add.inplace or residual.dtype == torch.float64):
        raise Unfit(f"its residual is {residual.dtype}, and the dropout's input {input.dtype}")
    if add.inplace:
        return dropped
    first, second = (residual.strides, dropped) if add.is_residual_first else (dropped, residual.strides)
    return product_strides(input.shape, first, input.shape, second)


def _plan(planning: Planning, input: TensorSpec, bias: Spec, *add_fields: Any) -> Plan:
    add = Add(*add_fields)
    return plan_elementwise(
        planning, (input, bias, add.residual), dropped=input, output_strides=sum_strides(input, add)
    )


_kernel = fused_kernel("dropout, residual", _plan)


def _run(input: torch.Tensor, around: Around, dropout: Dropout, add: Add) -> Any:
    return _kernel(dropout.p, input, around.bias, *add)


RESIDUAL = Pattern("dropout, residual", (Dropout, Add), _run)
