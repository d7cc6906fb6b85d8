"""Launches an elementwise kernel along the walk that suits its mask and its tensors.

Such a kernel takes `(output_ptr, ..., source_ptr, state, scalars..., route, output_layout, input_layout)`.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl

from gems_dropout.runtime.launch import ALIGNMENT, Launch
from gems_dropout.streams.mask import Mask, Pattern, State
from gems_dropout.streams.stored import StoredPattern, stored_mask
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.strides import Ints, extent, memory_order, runs_of, unshared
from gems_dropout.tiling.vectors import MAX_WIDTH, Layout, Route, Space, layout, store


@functools.lru_cache(maxsize=4096, typed=True)  # Patterns of different streams may be equal as tuples.
def _plan(
    kernel: Any, pattern: Pattern, shape: Ints, itemsize: int, strides: tuple[Ints, ...], constants: tuple
) -> Launch | None:
    """The launch, or None where a table of the mask is cheaper than drawing it again for each repeat."""
    count, order = math.prod(shape), memory_order(strides[0])
    width = math.gcd(min(ALIGNMENT // itemsize, MAX_WIDTH), count)
    runs = runs_of(shape, pattern.strides, order)
    one_draw_per_vector = runs[0].stride == 0 and runs[0].size % width == 0
    if any(run.stride == 0 for run in runs) and not one_draw_per_vector and type(pattern) is not StoredPattern:
        return None
    reach = [count, pattern.start + extent(shape, pattern.strides), *(extent(shape, each) for each in strides)]
    walk = pattern.walk(Space(shape, order, width, index_type(*reach)))
    layouts = [layout(shape, each, walk.order, walk.width) for each in strides]
    geometry = (walk.route, *layouts, *map(tl.constexpr, constants))
    return Launch(kernel, walk.grid, geometry)


def run(
    kernel: Any,
    mask: Mask,
    output: torch.Tensor,
    input: torch.Tensor,
    scalars: tuple[float, ...],
    *,
    extra: tuple[torch.Tensor, ...] = (),
    constants: tuple = (),
) -> torch.Tensor:
    """Fill `output` from `input`, which may be the same tensor. `extra` outputs are laid out like `output`."""
    shape = output.shape
    if 0 in shape:
        return output
    launch = _plan(kernel, mask.pattern, shape, output.element_size(), (output.stride(), input.stride()), constants)
    if launch is None:
        sizes = unshared(shape, mask.pattern.strides)
        table = write_mask(mask, torch.empty(sizes, dtype=torch.bool, device=output.device))
        return run(kernel, stored_mask(table, shape), output, input, scalars, extra=extra, constants=constants)
    launch((output, *extra, input, mask.source), (mask.state, *scalars))
    return output


@triton.jit
def mask_kernel(output_ptr: tl.tensor, source_ptr: tl.tensor, state: State, route: Route, place: Layout) -> None:
    store(output_ptr, route.tile(route.geometry), place, route.keep(source_ptr, state, route.geometry))


def write_mask(mask: Mask, output: torch.Tensor) -> torch.Tensor:
    """Write the mask itself into a bool tensor, which has size 1 along any shared dimension."""
    launch = _plan(mask_kernel, mask.pattern, output.shape, 1, (output.stride(),), ())
    if launch is None:
        raise ValueError(f"a mask of shape {tuple(output.shape)} must have size 1 along its shared dimensions")
    launch((output, mask.source), (mask.state,))
    return output
