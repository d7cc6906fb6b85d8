"""Alpha dropout's arithmetic: a scale and a shift that keep a SELU network's mean and variance."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from gems_dropout.ops import elementwise
from gems_dropout.runtime.floats import choose, narrow, widen
from gems_dropout.runtime.launch import TRITON_TYPES
from gems_dropout.streams.mask import Mask, State
from gems_dropout.tiling.vectors import Layout, Route, load, store

SELU_SATURATION = 1.7580993408473766


def alpha_scale(p: float) -> float:
    return 1 / math.sqrt((SELU_SATURATION * SELU_SATURATION * p + 1) * (1 - p))


@triton.jit
def alpha_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    source_ptr: tl.tensor,
    state: State,
    scale: tl.tensor,
    kept_shift: tl.tensor,
    dropped_shift: tl.tensor,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
    PRODUCT_TYPE: tl.constexpr,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    keep = route.keep(source_ptr, state, route.geometry)
    product = widen(narrow(value * choose(keep, scale, 0.0, value.dtype), PRODUCT_TYPE))
    store(output_ptr, tile, output_layout, product + choose(keep, kept_shift, dropped_shift, value.dtype))


class Alpha(NamedTuple):
    scale: float
    kept_shift: float
    dropped_shift: float
    product_type: torch.dtype  # Stock rounds the product to the tensor's dtype before it adds the shift.

    def apply(self, mask: Mask, output: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        scalars = (self.scale, self.kept_shift, self.dropped_shift)
        return elementwise.run(alpha_kernel, mask, output, input, scalars, constants=(TRITON_TYPES[self.product_type],))
