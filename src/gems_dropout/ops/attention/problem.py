"""The sizes of one call, and where each matrix of scores finds its operands."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_dropout.ops.attention.tiles import Precision
from gems_dropout.ops.common.checks import broadcasts
from gems_dropout.rng.bit_words import WORD
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.plan import Chip, Ints, TensorSpec
from gems_dropout.tiling.batches import Matrices, broadcast_to, matrices
from gems_dropout.tiling.strides import next_power_of_2
from gems_dropout.tiling.vectors import MAX_WIDTH as MAX_UNIT

MAX_WIDTH = 256  # of either head dimension
ALIGNED = 4  # Rows that start at multiples of so many elements are loaded and stored in wide pieces.


def _block_for(size: int) -> int:
    return max(next_power_of_2(size), WORD.value)


def group_of(queries: Sequence[int], keys: Sequence[int], values: Sequence[int]) -> int | None:
    """`Problem.group` for these shapes, or None unless the queries have a matrix for each of the result's."""
    heads = queries[-3] if len(queries) > 2 else 1
    fewer = [each[-3] for each in (keys, values) if len(each) > 2 and each[-3] != 1 and each[-3] != heads]
    if any(each != fewer[0] or each == 0 or heads % each for each in fewer):
        return None
    is_regular = all(len(each) <= len(queries) and broadcasts(each[:-3], queries[:-3]) for each in (keys, values))
    return (heads // fewer[0] if fewer else 1) if is_regular else None


class Problem(NamedTuple):
    shape: Ints  # of the weights, as the product takes them
    width: int  # the values' head dimension
    dtype: torch.dtype  # of the products
    tf32: bool
    depth: int = 0  # the head dimension of the queries and keys, unless the scores are given
    diagonal: int | None = None  # Query `i` sees the keys up to `i + diagonal`.
    group: int = 1  # how many heads of queries share one of keys and values
    has_changing_lengths: bool = False  # Its kernels then suit all lengths that are aligned alike.

    @property
    def block_width(self) -> int:
        return _block_for(self.width)

    @property
    def block_depth(self) -> int:
        return self.depth and _block_for(self.depth)

    @property
    def has_aligned_rows(self) -> bool:
        """Of weights that lie densely, as the gradient's do."""
        return self.shape[-1] % ALIGNED == 0

    def precision(self, chip: Chip) -> Precision:
        tf32 = self.tf32 and chip.has_tf32
        by_terms = self.dtype == torch.float32 and chip.has_tensor_cores and not tf32
        return Precision(*map(constant, (TRITON_TYPES[self.dtype], tf32, by_terms)))

    def _split_shape(self, shape: Ints) -> Ints:
        if self.group == 1:
            return shape
        inner = self.group if shape[-3] == self.shape[-3] else 1
        return *shape[:-3], shape[-3] // inner, inner, *shape[-2:]

    def split(self, tensor: TensorSpec) -> TensorSpec:
        """With the weights' rank, and grouped heads as two dimensions, after which it broadcasts as usual."""
        added = len(self.shape) - len(tensor.shape)
        shape, strides = self._split_shape((1,) * added + tensor.shape), (0,) * added + tensor.strides
        if self.group > 1:
            strides = *strides[:-3], strides[-3] * shape[-3], *strides[-3:]
        # The stride along a size of 1 is arbitrary, and must neither look shared nor misaligned.
        strides = tuple([MAX_UNIT if size == 1 else stride for size, stride in zip(shape[:-1], strides, strict=False)])
        return tensor._replace(shape=shape, strides=(*strides, tensor.strides[-1]))

    def per_matrix(self, tensor: TensorSpec) -> TensorSpec:
        return broadcast_to(self.split(tensor), (*self._split_shape(self.shape)[:-2], *tensor.shape[-2:]))

    def matrices(self, tensor: TensorSpec) -> Matrices:
        return matrices(self.per_matrix(tensor))

    def factor(self, tensor: TensorSpec, *, least_runs: int = 1) -> Matrices:
        """With a row for each query or key. A product's kernels mask all that lies beyond those."""
        if not self.depth:
            return self.matrices(tensor)
        place = matrices(self.per_matrix(tensor), repeats_last_row=True, least_runs=least_runs)
        return place._replace(columns_in_units=constant(place.columns_in_units))
