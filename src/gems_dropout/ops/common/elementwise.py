"""Adds an elementwise kernel to a plan, along the walk that suits its mask and its tensors.

Such a kernel takes `(tensors..., its own arguments..., state, route, each tensor's layout...)`.
"""

import math

import torch

from gems_dropout.rng.mask import Mask, State
from gems_dropout.rng.stored import StoredPattern, stored_mask
from gems_dropout.runtime.language import Kernel, tl, triton
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.strides import extent, memory_order, preserved_strides, row_major, runs_of, unshared
from gems_dropout.tiling.vectors import MAX_WIDTH, Layout, Route, Space, layout, store


def empty_like(draft: Draft, tensor: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    return draft.empty(dtype or tensor.dtype, tensor.shape, preserved_strides(tensor.shape, tensor.strides))


def _redraws_within_vectors(mask: Mask, space: Space) -> bool:
    """Whether a table of the mask is cheaper than drawing it again for each repeat."""
    if 0 not in mask.pattern.strides or type(mask.pattern) is StoredPattern:
        return False
    runs = runs_of(space.shape, mask.pattern.strides, space.order)
    one_draw_per_vector = runs[0].stride == 0 and runs[0].size % space.width == 0
    return any(run.stride == 0 for run in runs) and not one_draw_per_vector


def launch(draft: Draft, kernel: Kernel, mask: Mask, tensors: tuple[TensorSpec, ...], *own_arguments: object) -> None:
    """`tensors` are the output and, if there is one, the input, which may be the same."""
    output, pattern = tensors[0], mask.pattern
    shape, count = output.shape, output.numel
    if not count:
        return
    distinct = {each.strides for each in tensors}
    reach = index_type(count, *[pattern.start + extent(shape, each) for each in {pattern.strides, *distinct}])
    width = math.gcd(min(ALIGNMENT // output.dtype.itemsize, MAX_WIDTH), count)
    space = Space(shape, memory_order(output.strides), width, reach, draft.chip.interpreted, count)
    if _redraws_within_vectors(mask, space):
        sizes = unshared(shape, pattern.strides)
        mask = stored_mask(write_mask(draft, mask, draft.empty(torch.bool, sizes, row_major(sizes))), shape)
    walk = mask.pattern.walk(space)
    layouts = {strides: layout(shape, strides, walk.order, walk.width) for strides in distinct}
    arguments = (*tensors, *own_arguments, mask.state, walk.route, *[layouts[each.strides] for each in tensors])
    draft.launches.append(Launch(kernel, walk.grid, arguments))


@triton.jit
def dropout_mask_kernel(output_ptr: tl.tensor, state: State, route: Route, place: Layout) -> None:
    store(output_ptr, route.tile(route.geometry), place, route.keep(state, route.geometry))


def write_mask(draft: Draft, mask: Mask, output: TensorSpec) -> TensorSpec:
    """The mask itself, into a bool tensor that has size 1 along any shared dimension."""
    if unshared(output.shape, mask.pattern.strides) != output.shape:
        raise ValueError(f"a mask of shape {tuple(output.shape)} must have size 1 along its shared dimensions")
    launch(draft, dropout_mask_kernel, mask, (output,))
    return output
