"""`dropout(activation(input + bias)) + residual`."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.fused_dropout import planners
from gems_dropout.ops.fused.fused_dropout.formulas import FusedDropoutBackward, FusedDropoutCall

FUSED_DROPOUT = FusedOp(
    "fused_dropout",
    arguments=FusedDropoutCall,
    forward=Direction(
        FusedDropoutCall,
        planners.forward,
        schema="Tensor input, Tensor? bias, Tensor? residual, str activation",
        schema_results=1,
        rows=("input", "residual"),
        parameters=("bias",),
    ),
    backward=Direction(
        FusedDropoutBackward,
        planners.backward,
        schema="Tensor grad, Tensor? input, Tensor? bias, str activation, ScalarType input_dtype, bool sum_columns",
        schema_results=2,
        rows=("grad", "input"),
        parameters=("bias",),
    ),
)
