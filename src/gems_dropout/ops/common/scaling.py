"""Scales the kept elements and zeroes the rest, by a mask that is drawn or by one that is stored."""

from typing import NamedTuple, Protocol

import torch

from gems_dropout.ops.common import elementwise
from gems_dropout.rng.mask import Mask, State
from gems_dropout.rng.stored import stored_mask
from gems_dropout.runtime.floats import choose, either, widened
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, TensorSpec
from gems_dropout.tiling.vectors import Layout, Route, load, store


@triton.jit
def dropout_scale_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    scale: tl.tensor,
    state: State,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    keep = route.keep(state, route.geometry)
    # A product, not a select: a dropped inf must become NaN, as in stock.
    store(output_ptr, tile, output_layout, value * choose(keep, scale, 0.0, value.dtype))


@triton.jit
def dropout_masked_scale_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    scale: tl.tensor,
    state: State,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    mask = route.keep(state, route.geometry)
    # Stock multiplies by the byte itself, and a uint8 mask may hold more than 1.
    store(output_ptr, tile, output_layout, mask.to(value.dtype) * value * tl.full((), scale, value.dtype))


class Arithmetic(Protocol):
    """What a dropout does with its mask, in a kernel and in plain operations."""

    @property
    def scale(self) -> float: ...

    def apply(self, draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec) -> TensorSpec: ...

    def formula(self, keep: torch.Tensor, input: torch.Tensor) -> torch.Tensor: ...


class Scale(NamedTuple):
    scale: float

    def apply(self, draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec) -> TensorSpec:
        elementwise.launch(draft, dropout_scale_kernel, mask, (output, input), self.scale)
        return output

    def formula(self, keep: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        value = widened(input)
        return (value * either(keep, self.scale, 0.0, value.dtype)).to(input.dtype)


def scale_by_stored(draft: Draft, mask: TensorSpec, output: TensorSpec, input: TensorSpec, scale: float) -> TensorSpec:
    elementwise.launch(draft, dropout_masked_scale_kernel, stored_mask(mask, input.shape), (output, input), scale)
    return output
