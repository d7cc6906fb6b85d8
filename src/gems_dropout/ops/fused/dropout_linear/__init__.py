"""`linear(dropout(input), weight, bias)`."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.dropout_linear import planners
from gems_dropout.ops.fused.dropout_linear.formulas import LinearBackward, LinearCall

DROPOUT_LINEAR = FusedOp(
    "dropout_linear",
    arguments=LinearCall,
    forward=Direction(
        LinearCall,
        planners.forward,
        schema="Tensor input, Tensor weight, Tensor? bias, ScalarType dtype",
        schema_results=1,
        rows=("input",),
        parameters=("weight", "bias"),
    ),
    backward=Direction(
        LinearBackward,
        planners.backward,
        schema="Tensor grad, Tensor? input, Tensor weight, ScalarType? input_dtype, bool sum_columns",
        schema_results=3,
        rows=(),  # The weight's gradient would be rounded once for each slab.
        parameters=("weight",),
    ),
)
