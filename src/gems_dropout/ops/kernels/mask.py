"""Writes a mask out: as bytes, as bits, or as the noise that stock multiplies by."""

from gems_dropout.rng import stock
from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import choose
from gems_dropout.runtime.language import tl, triton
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


@triton.jit
def dropout_bits_kernel(output_ptr: tl.tensor, state: State, route: Route) -> None:
    """A byte for each vector of eight elements, with the first in its lowest bit."""
    index, valid = route.tile(route.geometry)
    bits = tl.where(route.keep(state, route.geometry), 1 << tl.arange(0, 8)[None, :], 0)
    tl.store(output_ptr + index, tl.sum(bits, 1, keep_dims=True).to(tl.uint8), valid)


@triton.jit
def dropout_draw_kernel(state: State) -> None:
    """Only notes the call's seed and offset."""
    stock.noted_draw(state)
