"""Plans the op's kernels."""

import math
from typing import NamedTuple

from gems_dropout.ops.common.column_sums import sum_columns
from gems_dropout.ops.common.rowwise import (
    SUMMING_PROGRAMS,
    Spec,
    empty_rows,
    in_order,
    row_geometry,
    row_index_type,
    streaming_rows,
)
from gems_dropout.ops.fused.drop_path_add.formulas import DropPathBackward, DropPathCall
from gems_dropout.ops.fused.drop_path_add.kernels import drop_path_add_backward_kernel, drop_path_add_kernel
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Ints, Launch, TensorSpec
from gems_dropout.tiling.indexing import divisor
from gems_dropout.tiling.rows import Rows
from gems_dropout.tiling.strides import extent, memory_order


def _order(written: TensorSpec, channel_scale: Spec, places: Spec) -> Ints:
    """The dimensions as they lie in memory, with those of size 1 first."""
    order = tuple(sorted(memory_order(written.strides), key=lambda dim: written.shape[dim] > 1))
    innermost = written.shape[order[-1]]
    if channel_scale:
        shape = (1,) * (len(order) - len(channel_scale.shape)) + channel_scale.shape
        if shape != tuple(innermost if dim == order[-1] else 1 for dim in range(len(order))):
            raise Declined("its scale does not have one value for each step along the innermost dimension")
    if places and any(written.shape[dim] > 1 for dim in order[: order.index(0)]):
        raise Declined("its samples do not lie one after the other in memory")
    return order


class _InRows(NamedTuple):
    """The mask and the two tensors that a kernel reads, as rows of the tensor that it writes."""

    mask: Mask
    first: TensorSpec
    second: Spec
    sample_rows: int
    reach: int  # of offsets, which may go beyond those rows

    @classmethod
    def of(cls, mask: Mask, written: TensorSpec, first: TensorSpec, second: Spec, *extras: Spec) -> "_InRows":
        """`extras` are the channel scale and the samples' places."""
        order, reach = (
            _order(written, *extras),
            max(extent(each.shape, each.strides) for each in (first, second) if each),
        )
        first, second = first._replace(shape=written.shape), second and second._replace(shape=written.shape)
        mask, first, second = in_order(order, mask, first, second, keeps_columns=bool(extras[0]))
        return cls(mask, first, second, math.prod(first.shape[order.index(0) + 1 : -1]), reach)

    def split(self, draft: Draft, programs: int = 0) -> Rows:
        index_type = row_index_type(self.mask, self.first, self.second, reach=self.reach)
        return streaming_rows(draft, self.first, index_type, programs)

    def last_arguments(self, rows: Rows) -> tuple:
        geometry = row_geometry(self.mask, self.first, self.second)
        return self.mask.state, self.mask.scale, rows, divisor(self.sample_rows), *geometry


def forward(draft: Draft, mask: Mask, call: DropPathCall[TensorSpec], output: TensorSpec) -> None:
    seen = _InRows.of(mask, output, call.residual, call.input, call.channel_scale, call.slots)
    rows, tensors = seen.split(draft), (output, call.input, call.channel_scale, call.residual, call.slots)
    draft.launches.append(Launch(drop_path_add_kernel, rows.grid, (*tensors, *seen.last_arguments(rows))))


def backward(draft: Draft, mask: Mask, call: DropPathBackward[TensorSpec], grad_input: Spec, grad_scale: Spec) -> None:
    if not grad_input:
        return
    seen = _InRows.of(mask, grad_input, call.grad, call.input, call.channel_scale, call.samples)
    rows = seen.split(draft, SUMMING_PROGRAMS * draft.chip.multiprocessors if grad_scale else 0)
    sums = grad_scale and empty_rows(draft, arithmetic_type(call.grad.dtype), (1, rows.groups, grad_scale.numel))
    tensors = (grad_input, sums, call.grad, call.input, call.channel_scale, call.samples)
    draft.launches.append(Launch(drop_path_add_backward_kernel, rows.grid, (*tensors, *seen.last_arguments(rows))))
    if sums:
        sum_columns(draft, sums, [grad_scale])
