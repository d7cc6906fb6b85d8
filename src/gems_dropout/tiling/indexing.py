"""Turns a running index into a memory offset, for any strides."""

from collections.abc import Sequence
from typing import NamedTuple

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.strides import Run

# A tile may reach past the last element, and those indices must not wrap either.
INT32_LIMIT = 2**31 - 2**26
_INT32, _INT64 = constant(tl.int32), constant(tl.int64)


def index_type(*extents: int) -> tl.constexpr:
    return _INT32 if max(extents) < INT32_LIMIT else _INT64


class Divisor(NamedTuple):
    """A divisor with the multiplier and shift that divide any index below 2^31 by it."""

    value: int
    multiplier: KernelArgument
    shift: KernelArgument


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(2**shift) // value), shift)


@triton.jit
def divide(index: tl.tensor, by: Divisor) -> tuple:
    """The quotient and the remainder."""
    if index.dtype == tl.int64:
        quotient = index // by.value
    else:
        product = index.to(tl.uint32).to(tl.uint64) * by.multiplier.to(tl.uint32).to(tl.uint64)
        quotient = (product >> by.shift.to(tl.uint64)).to(tl.int32)
    return quotient, index - quotient * by.value


class Steps(NamedTuple):
    """Runs as a kernel takes them, innermost first. The outermost needs no size."""

    sizes: tuple[Divisor, ...]
    strides: tuple[int, ...]
    unit: tl.constexpr


def steps(runs: Sequence[Run], unit: int = 1) -> Steps:
    """Strides travel as multiples of `unit`, which tells the compiler that wide loads are aligned."""
    sizes = tuple([divisor(run.size) for run in runs[:-1]])
    return Steps(sizes, tuple([run.stride // unit for run in runs]), constant(unit))


def common_unit(runs: Sequence[Run], width: int) -> int:
    """`width` if every stride is a multiple of it, else 1."""
    return width if all(run.stride % width == 0 for run in runs) else 1


@triton.jit
def offset_of(index: tl.tensor, runs: Steps) -> tl.tensor:
    offset = 0
    for run in tl.static_range(len(runs.sizes)):
        index, within = divide(index, runs.sizes[run])
        offset += within * runs.strides[run]
    return (offset + index * runs.strides[len(runs.sizes)]) * runs.unit


def step_constant(stride: int) -> int | tl.constexpr:
    """A stride of 1 allows wide loads and one of 0 a single load, if the compiler knows."""
    return constant(stride) if stride <= 1 else stride
