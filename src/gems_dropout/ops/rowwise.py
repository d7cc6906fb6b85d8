"""What the planners of the fused kernels share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gems_dropout.ops.kernels.column_sums import dropout_column_sums_kernel
from gems_dropout.rng.mask import RowPattern, State, reading_state
from gems_dropout.rng.portable import PortablePattern, inverse_keep, portable_mask
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Launch, TensorSpec
from gems_dropout.tiling.indexing import index_type
from gems_dropout.tiling.rows import row_layout
from gems_dropout.tiling.strides import Ints, cdiv, extent, is_dense, next_power_of_2, row_major
from gems_dropout.tiling.vectors import INTERPRETER_BLOCK

Spec = TensorSpec | None

SUM_TILE = (256, 16)  # Narrow, so that a few hundred columns still make many programs.


class RowMask(NamedTuple):
    """A mask over rows. Where everything is kept, `state` has no threshold."""

    state: State
    scale: float
    pattern: RowPattern
    held: Spec = None  # what a later plan needs for this mask, beside the call's draw

    def again(self, held: Spec) -> "RowMask":
        """This mask in a later plan, which has `held` among its arguments."""
        return self._replace(state=reading_state(self.state.threshold, held)) if held else self


def given_mask(
    draft: Draft, shape: Ints, key: Any, p: float, strides: Ints, start: int, *, is_needed_again: bool = False
) -> RowMask:
    """From the arguments with which a fused op's schema ends. `key` is as `key_state` takes it, or None to keep all."""
    if key is None:
        return RowMask(State(), 1.0, PortablePattern(row_major(shape)))
    pattern = PortablePattern(tuple(strides), start)
    mask = portable_mask(draft, pattern, p, key, is_needed_again=is_needed_again)
    return RowMask(mask.state, inverse_keep(p), pattern, *mask.held)


def needing_grad(*tensors: Spec) -> tuple[Spec, ...]:
    return tuple([each if each and each.needs_grad else None for each in tensors])


def empty_rows(draft: Draft, dtype: torch.dtype, shape: Ints) -> TensorSpec:
    return draft.empty(dtype, shape, row_major(shape))


def row_index_type(mask: RowMask, first: TensorSpec, *others: Spec, reach: int = 0) -> Any:
    """`reach` bounds the offsets into tensors of another shape."""
    strides = {mask.pattern.strides, first.strides, *[each.strides for each in others if each]}
    return index_type(reach, first.numel + mask.pattern.start + max([extent(first.shape, each) for each in strides]))


def row_geometry(mask: RowMask, first: TensorSpec, *others: Spec) -> tuple:
    """The mask's positions, then each tensor's layout."""
    shape = first.shape
    if any(other and other.shape != shape for other in others):
        raise RuntimeError(f"a fused kernel's tensors must all have the shape {tuple(shape)}")
    positions = mask.pattern.row_positions(shape, ALIGNMENT // first.dtype.itemsize)
    return positions, *[each and row_layout(shape, each.strides) for each in (first, *others)]


def are_packed(*parameters: Spec) -> bool:
    """Whether these per-column or per-row tensors lie as the kernels read them."""
    return all(not each or is_dense(each.shape, each.strides, range(len(each.shape))) for each in parameters)


def check_sizes(size: int, *parameters: Spec) -> None:
    for each in parameters:
        if each and each.numel != size:
            raise RuntimeError(f"a fused kernel needs {size} values, but got a tensor of shape {tuple(each.shape)}")


def sum_columns(
    draft: Draft, partial_sums: TensorSpec, results: Sequence[Spec], *, spacing: int = 0, tile: Ints = SUM_TILE
) -> None:
    """Into each result, `spacing` elements further in for each, the sum over its part of a (results, groups, width)."""
    _, groups, width = partial_sums.shape
    rows, columns = tile
    if draft.chip.interpreted:
        rows, columns = next_power_of_2(groups), min(next_power_of_2(width), INTERPRETER_BLOCK)
    passes = constant(1) if draft.chip.interpreted else cdiv(groups, rows)
    arguments = (
        tuple(results),
        spacing,
        partial_sums,
        groups,
        width,
        passes,
        *map(constant, (len(results), rows, columns)),
    )
    draft.launches.append(Launch(dropout_column_sums_kernel, (cdiv(width, columns), len(results)), arguments, warps=8))
