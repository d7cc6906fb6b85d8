"""Plans a matrix product: over cuBLAS, or by our kernel where that would waste tensor cores or a pass over memory."""

import math
from typing import NamedTuple

import torch

from gems_dropout.ops.common.column_sums import FEW_GROUPS_TILE, sum_columns
from gems_dropout.ops.common.matrices import copy_into, matrix, transposed
from gems_dropout.ops.common.product_kernels import Factors, OutputTiles, dropout_product_kernel
from gems_dropout.ops.common.rowwise import empty_rows
from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.plan import AtenCall, Chip, Draft, Launch, TensorSpec
from gems_dropout.tiling.indexing import divisor, index_type
from gems_dropout.tiling.matrices import matrix_layout
from gems_dropout.tiling.strides import cdiv, extent, next_power_of_2

LARGE_SHARED_BYTES = 160 * 1024  # A chip with less shared memory counts as small.
LEAST_BLOCK = 16  # of a product in a kernel, along each side
MAX_DEPTH_WITH_ADDEND = 512  # cuBLAS copies the addend first, which its quicker product does not make up for so far.
# A product this small takes the GPU less time than a call of cuBLAS takes the host.
MAX_SMALL_RANK, MAX_SMALL_ELEMENTS = 128, 2**23
PROGRAMS = 2  # per multiprocessor, for which a long sum is cut into runs
LEAST_RUN = 256

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


class Product(NamedTuple):
    """`scale * left @ right + addend`, of matrices. The addend may be the output itself, or one row for all."""

    left: TensorSpec
    right: TensorSpec
    scale: float = 1.0
    addend: TensorSpec | None = None
    tf32: bool = False  # whether fp32 factors may be rounded that much

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.left.dtype, self.right.dtype)

    @property
    def rank(self) -> int:
        return min(*self.left.shape, *self.right.shape)

    def block_for(self, size: int, most: int) -> int:
        """Only the rank gets a smaller one. Kernels then suit any number of tokens."""
        return min(most, max(next_power_of_2(size), LEAST_BLOCK)) if size == self.rank else most


class Tiling(NamedTuple):
    rows: int
    columns: int
    inner: int
    stages: int
    warps: int = 4

    def shared_bytes(self, product: Product) -> int:
        """A bound, which leaves room for the right factor's terms."""
        sizes = self.rows * product.left.dtype.itemsize + self.columns * product.right.dtype.itemsize
        terms = 0 if product.right.dtype == torch.bfloat16 else 6 * self.columns
        return self.inner * (self.stages * sizes + terms)

    def fitted(self, chip: Chip, product: Product) -> "Tiling":
        """No deeper than the rank, and within the chip's shared memory."""
        depth = product.left.shape[1]
        tiling = self._replace(inner=product.block_for(depth, self.inner))
        if depth == product.rank and depth <= self.inner:  # One pass has nothing to load ahead.
            tiling = tiling._replace(stages=1)
        while tiling.shared_bytes(product) > chip.shared_memory_bytes and tiling.stages > 1:
            tiling = tiling._replace(stages=tiling.stages - 1)
        return tiling


# By the bytes in an element of the right factor.
TILINGS = {2: Tiling(64, 128, 64, stages=3), 4: Tiling(64, 128, 32, stages=3)}


def factor_type(chip: Chip, stored: torch.dtype, dtype: torch.dtype) -> torch.dtype:
    """In which a product in `dtype` takes a large factor. Beside fp32, 16 bits go to the tensor cores as they are."""
    return stored if dtype == torch.float32 and stored.itemsize == 2 and chip.has_tensor_cores else dtype


def factors_of(chip: Chip, product: Product, tiling: Tiling, output_type: torch.dtype, passes: int) -> Factors:
    left, right = product.left, product.right
    needs_fp32 = output_type.itemsize > 2 and not (product.tf32 and chip.has_tf32)
    most_terms = 1 if product.dtype.itemsize == 2 else 3 if needs_fp32 else 2
    return Factors(
        left=matrix_layout(left.shape, left.strides),
        right=matrix_layout(right.shape, right.strides),
        left_terms=constant(min(_TERMS[left.dtype], most_terms)),
        right_terms=constant(min(_TERMS[right.dtype], most_terms)),
        block=constant(tiling.inner),
        stages=constant(tiling.stages),
        passes=constant(passes) if chip.interpreted else passes,
    )


def _by_kernel(draft: Draft, output: TensorSpec, product: Product) -> None:
    chip, addend = draft.chip, product.addend
    if addend and len(addend.shape) == 1:
        addend = addend._replace(shape=output.shape, strides=(0, 1))
    # The rank should be the rows: the left factor is split in registers, and a tile can have few rows.
    left_size, right_size = product.left.dtype.itemsize, product.right.dtype.itemsize
    if left_size < right_size or (left_size == right_size and output.shape[1] < min(product.left.shape)):
        product = product._replace(left=transposed(product.right), right=transposed(product.left))
        output, addend = transposed(output), addend and transposed(addend)
    left, right, (rows, columns) = product.left, product.right, output.shape
    tiling = TILINGS[right.dtype.itemsize]
    tiling = tiling._replace(rows=product.block_for(rows, tiling.rows)).fitted(chip, product)
    row_blocks, column_blocks = cdiv(rows, tiling.rows), cdiv(columns, tiling.columns)
    runs = min(PROGRAMS * chip.multiprocessors // (row_blocks * column_blocks), left.shape[1] // LEAST_RUN)
    passes = cdiv(left.shape[1], tiling.inner * (1 if addend else max(runs, 1)))
    runs = cdiv(left.shape[1], tiling.inner * passes)
    sums = empty_rows(draft, torch.float32, (1, runs, output.numel)) if runs > 1 else output
    place = matrix_layout(output.shape, output.strides)
    reach = [extent(each.shape, each.strides) for each in (left, right, sums, addend or sums)]
    tiles = OutputTiles(
        place=place,
        size_in_units=place.lines * place.length_in_units,
        rows=constant(tiling.rows),
        columns=constant(tiling.columns),
        inner_blocks=divisor(row_blocks if place.by_columns.value else column_blocks),
        index_type=index_type(*reach),
    )
    factors = factors_of(chip, product, tiling, output.dtype, passes)
    geometry = (factors, tiles, addend and matrix_layout(addend.shape, addend.strides))
    arguments = (sums, left, right, addend, product.scale, *geometry)
    draft.launches.append(Launch(dropout_product_kernel, (row_blocks * column_blocks, runs), arguments, tiling.warps))
    if runs > 1:
        sum_columns(draft, sums, [output], tile=FEW_GROUPS_TILE)


def _by_library(draft: Draft, output: TensorSpec, product: Product) -> None:
    dtype, addend = product.dtype, product.addend
    factors = {"mat1": matrix(draft, product.left, dtype), "mat2": matrix(draft, product.right, dtype)}
    is_direct = output.dtype == dtype == (addend or output).dtype
    result = output if is_direct else empty_rows(draft, dtype, output.shape)
    if is_direct and addend and addend != output:
        call = AtenCall("addmm", "out", {"self": addend, **factors, "alpha": product.scale, "out": output})
    else:
        beta = float(addend == result)
        call = AtenCall("addmm_", "", {"self": result, **factors, "beta": beta, "alpha": product.scale})
    draft.launches.append(call)
    if not is_direct and addend:
        draft.launches.append(AtenCall("add", "out", {"self": addend, "other": result, "out": output}))
    elif not is_direct:
        copy_into(draft, output, result)


def _kernel_gains(output: TensorSpec, product: Product) -> bool:
    addend = product.addend
    if torch.float64 in (product.dtype, output.dtype, (addend or output).dtype):
        return False
    if product.dtype == torch.float32:
        return any(each.dtype.itemsize == 2 for each in (product.left, product.right, output))
    sizes = *output.shape, (depth := product.left.shape[1])
    if addend == output or (addend and depth > MAX_DEPTH_WITH_ADDEND):
        return False
    is_small = min(sizes) <= MAX_SMALL_RANK and math.prod(sizes) // min(sizes) <= MAX_SMALL_ELEMENTS
    return is_small or bool(addend and len(addend.shape) == 2)


def multiply(draft: Draft, output: TensorSpec, product: Product) -> None:
    """Into a row-major matrix."""
    by = _by_kernel if draft.chip.has_tensor_cores and _kernel_gains(output, product) else _by_library
    by(draft, output, product)
