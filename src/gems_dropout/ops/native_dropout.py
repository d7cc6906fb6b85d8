"""`aten::native_dropout`, which returns its mask."""

import torch
import triton
import triton.language as tl

from gems_dropout.ops import elementwise
from gems_dropout.ops.arguments import check_input, check_probability
from gems_dropout.ops.dropout import forward_scale
from gems_dropout.runtime.floats import choose
from gems_dropout.streams.mask import State
from gems_dropout.streams.stock import Revision, draw_fused
from gems_dropout.tiling.vectors import Layout, Route, load, store


@triton.jit
def native_dropout_kernel(
    output_ptr: tl.tensor,
    mask_ptr: tl.tensor,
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
    store(output_ptr, tile, output_layout, value * choose(keep, scale, 0.0, value.dtype))
    store(mask_ptr, tile, output_layout, keep)


def draw_with_mask(
    input: torch.Tensor,
    keep_probability: float,
    mask_type: torch.dtype,
    revision: Revision,
    generator: torch.Generator | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    output, mask = torch.empty_like(input), torch.empty_like(input, dtype=mask_type)
    if input.numel():
        drawn = draw_fused(input, keep_probability, revision, generator)
        scale = forward_scale(keep_probability, input.dtype)
        elementwise.run(native_dropout_kernel, drawn, output, input, (scale,), extra=(mask,))
    return output, mask


def dropout(input: torch.Tensor, p: float, train: bool | None = True) -> tuple[torch.Tensor, torch.Tensor]:
    """`aten::native_dropout`: the output and its bool mask. `train=None` trains."""
    check_probability(p)
    check_input("input", input)
    if train is not None and not train:
        return input.detach().clone(), torch.ones_like(input, dtype=torch.bool)
    if p == 1:
        return torch.zeros_like(input), torch.zeros_like(input, dtype=torch.bool)
    return draw_with_mask(input, 1.0 - p, torch.bool, Revision.BLOCK_PER_VISIT)
