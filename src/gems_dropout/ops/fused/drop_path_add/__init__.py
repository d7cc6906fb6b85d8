"""`drop_path(input * channel_scale) + residual`, where the input may hold only some samples. Only `fuse` calls it."""

from gems_dropout.ops.fused.description import Direction, FusedOp
from gems_dropout.ops.fused.drop_path_add import planners
from gems_dropout.ops.fused.drop_path_add.formulas import DropPathBackward, DropPathCall

DROP_PATH_ADD = FusedOp(
    "drop_path_add",
    arguments=DropPathCall,
    forward=Direction(DropPathCall, planners.forward, rows=("input", "residual"), parameters=("channel_scale",)),
    backward=Direction(DropPathBackward, planners.backward, rows=("grad", "input"), parameters=("channel_scale",)),
)
