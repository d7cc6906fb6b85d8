"""What the ops share that scale a tensor by a stored mask."""

import torch

from gems_dropout.ops import elementwise
from gems_dropout.ops.arguments import broadcasts, check_input, check_memory
from gems_dropout.ops.kernels.masked import dropout_masked_scale_kernel
from gems_dropout.rng.stored import stored_mask
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.planned import launcher
from gems_dropout.tiling.strides import suggested_strides


def scale_by_stored(draft: Draft, mask: TensorSpec, output: TensorSpec, input: TensorSpec, scale: float) -> TensorSpec:
    elementwise.launch(draft, dropout_masked_scale_kernel, stored_mask(mask, input.shape), (output, input), scale)
    return output


def plan_masked_scale(draft: Draft, input: TensorSpec, mask: TensorSpec, scale: float) -> Plan:
    output = draft.empty(input.dtype, input.shape, suggested_strides(input.shape, input.strides))
    return draft.finish(scale_by_stored(draft, mask, output, input, scale))


scale_by_mask = launcher("masked_scale", plan_masked_scale)


def check_operands(name: str, input: torch.Tensor, mask: torch.Tensor) -> None:
    check_input(name, input)
    check_memory("mask", mask)
    if mask.device != input.device or not broadcasts(mask, input):
        raise RuntimeError(
            f"mask of size {tuple(mask.shape)} on {mask.device} must match the size and device of the tensor "
            f"it scales, {tuple(input.shape)} on {input.device}"
        )
