"""`aten::alpha_dropout` and its in-place form: a scale and a shift that keep a SELU network's mean and variance."""

import functools
import math
from typing import NamedTuple

import torch

from gems_dropout.ops.common import elementwise
from gems_dropout.ops.common.noise import NoiseOp, per_element
from gems_dropout.rng.mask import Mask, State
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.floats import arithmetic_type, choose, either, narrow, rounded, widen, widened
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, TensorSpec
from gems_dropout.tiling.vectors import Layout, Route, load, store

SELU_SATURATION = 1.7580993408473766


@triton.jit
def alpha_dropout_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    scale: tl.tensor,
    kept_shift: tl.tensor,
    dropped_shift: tl.tensor,
    PRODUCT_TYPE: tl.constexpr,
    state: State,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    keep = route.keep(state, route.geometry)
    product = widen(narrow(value * choose(keep, scale, 0.0, value.dtype), PRODUCT_TYPE))
    store(output_ptr, tile, output_layout, product + choose(keep, kept_shift, dropped_shift, value.dtype))


class Alpha(NamedTuple):
    scale: float
    kept_shift: float
    dropped_shift: float
    product_type: torch.dtype  # Stock rounds the product to the tensor's dtype before it adds the shift.

    def apply(self, draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec) -> TensorSpec:
        own = self.scale, self.kept_shift, self.dropped_shift, constant(TRITON_TYPES[self.product_type])
        elementwise.launch(draft, alpha_dropout_kernel, mask, (output, input), *own)
        return output

    def formula(self, keep: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        wide = arithmetic_type(input.dtype)
        product = (widened(input) * either(keep, self.scale, 0.0, wide)).to(self.product_type)
        return widened(product, either(keep, self.kept_shift, self.dropped_shift, wide)).to(input.dtype)


def alpha_scale(p: float) -> float:
    return 1 / math.sqrt((SELU_SATURATION * SELU_SATURATION * p + 1) * (1 - p))


@functools.lru_cache(maxsize=1024)
def rounded_alpha(p: float, dtype: torch.dtype) -> Alpha:
    """Stock builds the shift in a tensor of `dtype`, so every step of it is rounded."""
    scale = alpha_scale(p)
    floor = rounded(-SELU_SATURATION * scale, dtype)
    lift = rounded(SELU_SATURATION * scale * p, arithmetic_type(dtype))
    return Alpha(rounded(scale, dtype), rounded(lift, dtype), rounded(floor + lift, dtype), dtype)


ALPHA_DROPOUT = NoiseOp("alpha_dropout", per_element, rounded_alpha)
ALPHA_DROPOUT_ = NoiseOp("alpha_dropout_", per_element, rounded_alpha)


def alpha_dropout(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Set dropped elements to SELU's saturation value, and restore the mean and variance."""
    return ALPHA_DROPOUT(input, p, train)


def alpha_dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """`alpha_dropout` in place."""
    return ALPHA_DROPOUT_(input, p, train)
