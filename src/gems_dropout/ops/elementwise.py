"""Adds an elementwise kernel to a plan, along the walk that suits its mask and its tensors.

Such a kernel takes `(tensors..., its own arguments..., state, route, each tensor's layout...)`.
"""

import math
from typing import Any, NamedTuple

import torch

from gems_dropout.ops.kernels.alpha import alpha_dropout_kernel
from gems_dropout.ops.kernels.mask import dropout_mask_kernel
from gems_dropout.ops.kernels.scale import dropout_scale_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stored import StoredPattern, stored_mask
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.strides import extent, memory_order, preserved_strides, row_major, runs_of, unshared
from gems_dropout.tiling.vectors import MAX_WIDTH, Space, layout


def empty_like(draft: Draft, tensor: TensorSpec, dtype: torch.dtype | None = None) -> TensorSpec:
    return draft.empty(dtype or tensor.dtype, tensor.shape, preserved_strides(tensor.shape, tensor.strides))


def _redraws_within_vectors(mask: Mask, space: Space) -> bool:
    """Whether a table of the mask is cheaper than drawing it again for each repeat."""
    if 0 not in mask.pattern.strides or type(mask.pattern) is StoredPattern:
        return False
    runs = runs_of(space.shape, mask.pattern.strides, space.order)
    one_draw_per_vector = runs[0].stride == 0 and runs[0].size % space.width == 0
    return any(run.stride == 0 for run in runs) and not one_draw_per_vector


def launch(draft: Draft, kernel: Any, mask: Mask, tensors: tuple[TensorSpec, ...], *own_arguments: Any) -> None:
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


def write_mask(draft: Draft, mask: Mask, output: TensorSpec) -> TensorSpec:
    """The mask itself, into a bool tensor that has size 1 along any shared dimension."""
    if unshared(output.shape, mask.pattern.strides) != output.shape:
        raise ValueError(f"a mask of shape {tuple(output.shape)} must have size 1 along its shared dimensions")
    launch(draft, dropout_mask_kernel, mask, (output,))
    return output


class Scale(NamedTuple):
    scale: float

    def apply(self, draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec) -> TensorSpec:
        launch(draft, dropout_scale_kernel, mask, (output, input), self.scale)
        return output


class Alpha(NamedTuple):
    scale: float
    kept_shift: float
    dropped_shift: float
    product_type: torch.dtype  # Stock rounds the product to the tensor's dtype before it adds the shift.

    def apply(self, draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec) -> TensorSpec:
        scalars = self.scale, self.kept_shift, self.dropped_shift
        launch(draft, alpha_dropout_kernel, mask, (output, input), *scalars, constant(TRITON_TYPES[self.product_type]))
        return output
