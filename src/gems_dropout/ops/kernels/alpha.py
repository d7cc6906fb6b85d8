"""Alpha dropout's arithmetic: a scale and a shift that keep a SELU network's mean and variance."""

from gems_dropout.rng.mask import State
from gems_dropout.runtime.floats import choose, narrow, widen
from gems_dropout.runtime.language import tl, triton
from gems_dropout.tiling.vectors import Layout, Route, load, store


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
