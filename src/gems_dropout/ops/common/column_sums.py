"""Adds up the partial sums that a fused backward leaves, in a fixed order."""

from collections.abc import Sequence

import torch

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import narrow
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Ints, Launch, TensorSpec
from gems_dropout.tiling.strides import cdiv, next_power_of_2
from gems_dropout.tiling.vectors import INTERPRETER_BLOCK

NARROW_TILE = (256, 16)  # so that a few hundred columns still make many programs
FEW_GROUPS_TILE = (4, 512)


@triton.jit
def dropout_column_sums_kernel(
    results: tl.tuple,
    spacing: tl.tensor,
    sums_ptr: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    passes: tl.tensor,
    RESULTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """From a (RESULTS, groups, width) tensor. A result that is None is not wanted."""
    which = tl.program_id(1)
    column = tl.program_id(0).to(tl.int64) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    totals = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), sums_ptr.dtype.element_ty)
    for row_pass in range(passes):
        group = row_pass * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        offset = (which * groups + group).to(tl.int64) * width + column[None, :]
        totals += tl.load(sums_ptr + offset, (group < groups) & (column < width)[None, :], 0.0)
    total = tl.sum(totals, 0)
    for at in tl.static_range(RESULTS):
        if results[at] is not None:
            result = narrow(total, results[at].dtype.element_ty)
            tl.store(results[at] + at * spacing + column, result, column < tl.where(which == at, width, 0))


def sum_columns(
    draft: Draft,
    partial_sums: TensorSpec,
    results: Sequence[TensorSpec | None],
    *,
    spacing: int = 0,
    tile: Ints = NARROW_TILE,
) -> None:
    """Into each result, `spacing` elements further in for each, the sum over its part of a (results, groups, width)."""
    _, groups, width = partial_sums.shape
    rows, columns = tile
    if draft.chip.interpreted:
        rows, columns = next_power_of_2(groups), min(next_power_of_2(width), INTERPRETER_BLOCK)
    passes = constant(1) if draft.chip.interpreted else cdiv(groups, rows)
    constants = map(constant, (len(results), rows, columns))
    arguments = (tuple(results), spacing, partial_sums, groups, width, passes, *constants)
    draft.launches.append(Launch(dropout_column_sums_kernel, (cdiv(width, columns), len(results)), arguments, warps=8))


def column_sums(value: torch.Tensor) -> torch.Tensor:
    """The same in plain operations."""
    return value.sum_to_size(value.shape[-1])
