"""Scales the kept elements and zeroes the rest: the forward of every plain dropout, and every backward."""

from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import choose
from gems_dropout.runtime.language import tl, triton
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
