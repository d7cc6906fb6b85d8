"""`aten::native_dropout_backward` and its older form `_masked_scale`, which read a stored mask."""

import torch

from gems_dropout.ops.common.checks import broadcasts
from gems_dropout.ops.common.launching import Launcher, check_input, check_memory
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.ops.common.scaling import scale_by_stored
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Plan, TensorSpec
from gems_dropout.tiling.strides import suggested_strides


def plan_masked_scale(draft: Draft, serving: Serving, input: TensorSpec, mask: TensorSpec, scale: float) -> Plan:
    output = draft.empty(input.dtype, input.shape, suggested_strides(input.shape, input.strides))
    scale_by_stored(draft, mask, output, input, scale)
    if serving.keeps is Keeps.NOTHING:
        return draft.finish(output)

    def decline(*arguments: object) -> Plan:
        raise Declined("aten's derivative rounds the scale, which the kernel does not")

    def derivative(draw: Draw, grad: torch.Tensor, mask: torch.Tensor) -> list[torch.Tensor]:
        return [grad * (mask.to(grad.dtype) * scale)]

    return draft.finish(output, derivative=Derivative((input,), (output,), (mask,), decline, derivative))


_by_bool_mask = Launcher("native_dropout_backward", plan_masked_scale)
_by_byte_mask = Launcher("_masked_scale", plan_masked_scale)


def _check_operands(name: str, input: torch.Tensor, mask: torch.Tensor) -> None:
    check_input(name, input)
    check_memory("mask", mask)
    if mask.device != input.device or not broadcasts(mask.shape, input.shape):
        raise RuntimeError(
            f"mask of size {tuple(mask.shape)} on {mask.device} must match the size and device of the tensor "
            f"it scales, {tuple(input.shape)} on {input.device}"
        )


def native_dropout_backward(grad_output: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """`grad_output * mask * scale`, for a bool mask."""
    _check_operands("grad_output", grad_output, mask)
    if mask.dtype != torch.bool:
        raise RuntimeError(f"Mask should be Bool Scalar Type, but got {mask.dtype}")
    return _by_bool_mask(grad_output, mask, float(scale))


def _masked_scale(input: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    """`input * mask * scale`, for a uint8 mask."""
    _check_operands("input", input, mask)
    if mask.dtype != torch.uint8:
        raise RuntimeError(f"mask should be torch.uint8 dtype, but got {mask.dtype}")
    return _by_byte_mask(input, mask, float(scale))
