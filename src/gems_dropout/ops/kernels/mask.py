"""Writes a mask out: as bytes, or as the noise that stock multiplies by."""

import triton
import triton.language as tl

from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import choose
from gems_dropout.tiling.vectors import Layout, Route, store


@triton.jit
def dropout_mask_kernel(output_ptr: tl.tensor, state: State, route: Route, place: Layout) -> None:
    store(output_ptr, route.tile(route.geometry), place, route.keep(state, route.geometry))


@triton.jit
def dropout_noise_kernel(
    output_ptr: tl.tensor, scale: tl.tensor, ARITHMETIC: tl.constexpr, state: State, route: Route, place: Layout
) -> None:
    keep = route.keep(state, route.geometry)
    store(output_ptr, route.tile(route.geometry), place, choose(keep, scale, 0.0, ARITHMETIC))
