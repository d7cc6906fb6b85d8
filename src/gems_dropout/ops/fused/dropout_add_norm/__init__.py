"""`norm(dropout(input + input_bias) + residual)`."""

import dataclasses

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.dropout_add_norm import planners
from gems_dropout.ops.fused.dropout_add_norm.formulas import NormArguments, NormBackward, NormCall

DROPOUT_ADD_NORM = FusedOp(
    "dropout_add_norm",
    arguments=NormArguments,
    forward=Direction(
        NormCall,
        planners.forward,
        schema="Tensor input, Tensor? residual, Tensor weight, Tensor? bias, Tensor? input_bias, float eps, "
        "bool centred, ScalarType total_dtype, bool keep_total",
        schema_results=3,
        rows=("input", "residual"),
        parameters=("weight", "bias", "input_bias"),
    ),
    backward=Direction(
        NormBackward,
        planners.backward,
        schema="Tensor grad, Tensor? grad_total, Tensor total, Tensor moments, Tensor weight, float eps, "
        "bool centred, ScalarType? residual_dtype, int sums",
        schema_results=3,
        rows=("grad", "grad_total", "total", "moments"),
        parameters=("weight", "moments"),
    ),
    gradient_fields=("grad", "grad_total"),  # A second derivative flows through the saved sum.
    for_backward={"keep_total": True, "is_total_private": True},
)

# For `fuse`, which may scale the input's columns.
SCALED_ADD_NORM = dataclasses.replace(
    DROPOUT_ADD_NORM,
    forward=dataclasses.replace(
        DROPOUT_ADD_NORM.forward, parameters=(*DROPOUT_ADD_NORM.forward.parameters, "input_scale")
    ),
)
