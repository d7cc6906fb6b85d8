"""Stride arithmetic, including the rules by which stock lays out its results."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_dropout.runtime.plan import Ints
from gems_dropout.runtime.private.torch_private import modes_suspended


class Run(NamedTuple):
    """Neighbouring dimensions that one stride describes."""

    size: int
    stride: int


def cdiv(numerator: int, denominator: int) -> int:
    """Triton's own takes microseconds on the host."""
    return -(-numerator // denominator)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def memory_order(strides: Sequence[int]) -> Ints:
    """The dimensions from outermost to innermost."""
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


@functools.lru_cache(maxsize=64)  # One plan asks the same several times.
def runs_of(shape: Ints, strides: Ints, order: Sequence[int]) -> tuple[Run, ...]:
    """The fewest runs that visit the elements in `order`, innermost first."""
    runs, size, stride = [], 1, 1
    for dim in reversed(order):
        if shape[dim] == 1:
            continue
        if size == 1:
            size, stride = shape[dim], strides[dim]
        elif strides[dim] == size * stride:
            size *= shape[dim]
        else:
            runs.append(Run(size, stride))
            size, stride = shape[dim], strides[dim]
    return *runs, Run(size, stride)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Ints:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride = stride * shape[dim]
    return tuple(strides)


def row_major(shape: Sequence[int], shared: Sequence[int] = ()) -> Ints:
    """Row-major strides, as if the `shared` dimensions had size 1 and were then expanded."""
    dims = range(len(shape))
    return dense_strides(shape, [dim for dim in dims if dim not in shared] if shared else dims)


def unshared(shape: Sequence[int], strides: Sequence[int]) -> Ints:
    """The shape with size 1 along the dimensions that `strides` share."""
    return tuple(1 if stride == 0 else size for size, stride in zip(shape, strides, strict=True))


def compacted(tensor: torch.Tensor) -> torch.Tensor:
    """Without the repeats of a dimension that has been expanded, unless those need gradients."""
    for dim, stride in enumerate(() if tensor.requires_grad else tensor.stride()):
        if stride == 0 and tensor.size(dim) > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """One more than the offset of the last element."""
    return 1 + sum(map(operator.mul, shape, strides)) - sum(strides)


@functools.lru_cache(maxsize=64)
def is_dense(shape: Ints, strides: Ints, order: Sequence[int] | None = None) -> bool:
    """Whether the elements fill their memory without gap or overlap, in `order` if one is given."""
    return runs_of(shape, strides, order or memory_order(strides)) == ((math.prod(shape), 1),)


def may_overlap(shape: Ints, strides: Ints) -> bool:
    """False if every element certainly has an address of its own."""
    reach = 1
    for run in runs_of(shape, strides, memory_order(strides)):
        if run.stride < reach:
            return 0 not in shape
        reach += (run.size - 1) * run.stride
    return False


def _channels_last(rank: int) -> Ints:
    return (0, *range(2, rank), 1)


def preserved_strides(shape: Ints, strides: Ints) -> Ints:
    """The strides of `empty_like`."""
    if 0 not in shape and is_dense(shape, strides):
        return strides
    with modes_suspended():
        return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def suggested_strides(shape: Ints, strides: Ints) -> Ints:
    """The strides of aten's `suggest_memory_format`: channels-last if these clearly are, else row-major."""
    if len(shape) not in (4, 5) or strides[1] == 0 or 0 in shape:
        return row_major([max(size, 1) for size in shape])
    order, reach = _channels_last(len(shape)), 0
    for dim in reversed(order):
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return row_major(shape)
        reach = strides[dim] * shape[dim]
    return dense_strides(shape, order)


def product_strides(shape: Ints, strides: Ints, other_shape: Ints, other_strides: Ints) -> Ints:
    """The strides that aten's TensorIterator gives `tensor * other`, where `other` broadcasts."""
    rank = len(shape)
    if shape == other_shape:
        for order in [tuple(range(rank)), *([_channels_last(4)] if rank == 4 else [])]:
            if is_dense(shape, strides, order) and is_dense(shape, other_strides, order):
                return dense_strides(shape, order)
        if strides == other_strides and is_dense(shape, strides):
            return strides
    broadcast = [stride * (a == b) for a, b, stride in zip(shape, other_shape, other_strides, strict=True)]

    def lies_outside(dim: int, other_dim: int) -> bool | None:
        for operand in (strides, broadcast):
            if operand[dim] and operand[other_dim]:
                if operand[dim] != operand[other_dim]:
                    return operand[dim] > operand[other_dim]
                if shape[dim] > shape[other_dim]:
                    return True
        return None

    # The comparison is not a total order, so only aten's kind of sort, by insertion, gives its result.
    inner_first = list(reversed(range(rank)))
    for start in range(1, rank):
        moving = start
        for at in reversed(range(start)):
            outside = lies_outside(inner_first[at], inner_first[moving])
            if outside:
                inner_first[at], inner_first[moving] = inner_first[moving], inner_first[at]
                moving = at
            elif outside is not None:
                break
    return dense_strides(shape, inner_first[::-1])
