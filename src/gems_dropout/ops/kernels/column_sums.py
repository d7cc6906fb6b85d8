"""Adds up the partial sums that a fused backward leaves, in a fixed order."""

from gems_dropout.runtime.floats import narrow
from gems_dropout.runtime.language import tl, triton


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
