"""A whole LoRA layer: `linear(input, weight, bias) + scaling * up(down(dropout(input)))`. Only `fuse` calls it."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.lora_linear import planners
from gems_dropout.ops.fused.lora_linear.formulas import COPIED, LoraBackward, LoraCall

LORA_LINEAR = FusedOp(
    "lora_linear",
    arguments=LoraCall,
    forward=Direction(
        LoraCall, planners.forward, rows=("input", "addend"), parameters=(), strided=("down", "up", "weight", "bias")
    ),
    backward=Direction(LoraBackward, planners.backward, rows=(), parameters=()),
    gradient_fields=("grad", "grad_hidden", *[f"grad_{name}_copy" for name in COPIED]),
)
