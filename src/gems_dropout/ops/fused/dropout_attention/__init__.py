"""`dropout(softmax(q @ k.mT * scale + bias, -1)) @ v`."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.dropout_attention import planners
from gems_dropout.ops.fused.dropout_attention.formulas import DropoutAttentionBackward, DropoutAttentionCall

_OPERANDS = "Tensor input, Tensor keys, Tensor values, Tensor? bias, bool causal, float? scale"

DROPOUT_ATTENTION = FusedOp(
    "dropout_attention",
    arguments=DropoutAttentionCall,
    forward=Direction(
        DropoutAttentionCall,
        planners.forward,
        schema=_OPERANDS,
        schema_results=2,
        rows=(),
        parameters=(),
        strided=("input", "keys", "values", "bias"),
        own_dims={"input": 0, "keys": 2, "values": 2, "bias": 0},
    ),
    backward=Direction(
        DropoutAttentionBackward,
        planners.backward,
        schema=f"Tensor grad, {_OPERANDS}, Tensor output, Tensor logsumexp, bool bias_needs_grad",
        schema_results=4,
        rows=(),
        parameters=(),
    ),
)
