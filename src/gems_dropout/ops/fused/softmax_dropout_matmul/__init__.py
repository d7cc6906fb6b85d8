"""`dropout(softmax(scores * scale + bias, -1)) @ values`."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.softmax_dropout_matmul import planners
from gems_dropout.ops.fused.softmax_dropout_matmul.folded import FoldedBackward, FoldedCall
from gems_dropout.ops.fused.softmax_dropout_matmul.formulas import AttentionArguments, AttentionBackward, AttentionCall

SOFTMAX_DROPOUT_MATMUL = FusedOp(
    "softmax_dropout_matmul",
    arguments=AttentionArguments,
    forward=Direction(
        AttentionCall,
        planners.forward,
        schema="Tensor input, Tensor values, Tensor? bias, float scale, ScalarType dtype, ScalarType? weights_dtype",
        schema_results=6,
        rows=(),  # The values have no row for each of the mask's.
        parameters=(),
        strided=("input", "values", "bias"),
        own_dims={"input": 0, "values": 2, "bias": 0},
    ),
    backward=Direction(
        AttentionBackward,
        planners.backward,
        schema="Tensor grad, Tensor? grad_weights, Tensor input, Tensor values, Tensor? bias, Tensor tops, "
        "Tensor inverses, Tensor steps, Tensor units, float scale, ScalarType dtype, bool input_needs_grad, "
        "bool values_need_grad, bool bias_needs_grad",
        schema_results=3,
        rows=(),
        parameters=("tops", "inverses", "units"),
    ),
    gradient_fields=("grad", "grad_weights"),
    for_backward={"keeps_rows": True},
)

FOLDED_ATTENTION = FusedOp(
    "folded_attention",
    arguments=FoldedCall,
    forward=Direction(
        FoldedCall, planners.folded_forward, rows=(), parameters=(), strided=("input", "values", "bias", "second_bias")
    ),
    backward=Direction(FoldedBackward, planners.folded_backward, rows=(), parameters=()),
    gradient_fields=("grad", "grad_weights", "grad_signed"),
)
