"""Scales a tensor by a stored mask: the backward of the two ops that return one."""

import torch
import triton
import triton.language as tl

from gems_dropout.ops import elementwise
from gems_dropout.ops.arguments import broadcasts, check_input, check_memory
from gems_dropout.streams.mask import State
from gems_dropout.streams.stored import stored_mask
from gems_dropout.tiling.strides import suggested_strides
from gems_dropout.tiling.vectors import Layout, Route, load, store


@triton.jit
def masked_scale_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    mask = route.keep(mask_ptr, state, route.geometry)
    # Stock multiplies by the byte itself, and a uint8 mask may hold more than 1.
    store(output_ptr, tile, output_layout, mask.to(value.dtype) * value * tl.full((), scale, value.dtype))


def scale_by_mask(input: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
    output = input.new_empty_strided(input.shape, suggested_strides(input.shape, input.stride()))
    return elementwise.run(masked_scale_kernel, stored_mask(mask, input.shape), output, input, (float(scale),))


def check_operands(name: str, input: torch.Tensor, mask: torch.Tensor) -> None:
    check_input(name, input)
    check_memory("mask", mask)
    if mask.device != input.device or not broadcasts(mask, input):
        raise RuntimeError(
            f"mask of size {tuple(mask.shape)} on {mask.device} must match the size and device of the tensor "
            f"it scales, {tuple(input.shape)} on {input.device}"
        )
