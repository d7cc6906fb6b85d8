"""Scales the kept elements and zeroes the rest: the forward of every plain dropout, and every backward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gems_dropout.ops import elementwise
from gems_dropout.runtime.floats import choose
from gems_dropout.streams.mask import Mask, State
from gems_dropout.tiling.vectors import Layout, Route, load, store


@triton.jit
def scale_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    source_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    keep = route.keep(source_ptr, state, route.geometry)
    # A product, not a select: a dropped inf must become NaN, as in stock.
    store(output_ptr, tile, output_layout, value * choose(keep, scale, 0.0, value.dtype))


class Scale(NamedTuple):
    scale: float

    def apply(self, mask: Mask, output: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        return elementwise.run(scale_kernel, mask, output, input, (self.scale,))
