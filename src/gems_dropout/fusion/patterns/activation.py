"""`dropout(activation(input))`."""

from typing import Any

import torch

from gems_dropout.fusion.patterns.elementwise import plan_elementwise
from gems_dropout.fusion.patterns.pattern import Around, Pattern
from gems_dropout.fusion.planning import Planning, fused_kernel
from gems_dropout.fusion.steps import Activation, Dropout
from gems_dropout.ops.rowwise import Spec
from gems_dropout.runtime.plan import Plan, TensorSpec
from gems_dropout.tiling.strides import product_strides


def _plan(planning: Planning, input: TensorSpec, bias: Spec, activation: str, owns_output: bool) -> Plan:
    strides = product_strides(input.shape, input.strides, input.shape, input.strides)
    return plan_elementwise(
        planning,
        (input, bias, None),
        dropped=input._replace(strides=strides, misalignment=0),
        output_strides=strides,
        activation=activation,
        saves_output=activation == "relu" and owns_output,
    )


_kernel = fused_kernel("activation, dropout", _plan)


def _run(input: torch.Tensor, around: Around, activation: Activation, dropout: Dropout) -> Any:
    if activation.inplace and not around.owns_input:
        return "its activation changes a tensor in place that other code may see"
    return _kernel(dropout.p, input, around.bias, activation.name, around.owns_output)


ACTIVATION = Pattern("activation, dropout", (Activation, Dropout), _run, saves_input=True)
