"""Scales a tensor by a stored mask or noise."""

from gems_dropout.rng.mask import State
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.vectors import Layout, Route, load, store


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
