"""Tiles for elementwise kernels.

A kernel numbers a tensor's elements in some order of its dimensions and takes them `width` at a time. A tile is
the pair `(index, valid)`, as columns, of the vectors that one program handles. With a third axis, Triton 3.6 would
spread the wrong one over its threads.
"""

from typing import NamedTuple

from gems_dropout.runtime.compiling import constant
from gems_dropout.runtime.floats import narrow, widen
from gems_dropout.runtime.language import Kernel, KernelArgument, tl, triton
from gems_dropout.tiling.indexing import Steps, common_unit, offset_of, step_constant, steps
from gems_dropout.tiling.strides import Ints, Run, cdiv, next_power_of_2, runs_of

MAX_WIDTH = 8
PROGRAM_THREADS = 128
VECTORS_PER_THREAD = 1
INTERPRETER_BLOCK = 2**16


class Space(NamedTuple):
    """What a mask needs to know about a call's tensors to choose a walk."""

    shape: Ints
    order: Ints  # of the output's dimensions in memory
    width: int  # the most elements that one access can hold and that divide their number
    index_type: tl.constexpr
    interpreted: bool
    numel: int

    def is_innermost(self, strides: Ints) -> bool:
        """Whether `strides` step by 1 where the output does, so that their order reads memory well."""
        return runs_of(self.shape, strides, self.order)[0].stride == 1


class Route(NamedTuple):
    """The two functions that a kernel calls, with their constants. They are apart so that loads start first."""

    tile: tl.constexpr  # tile(geometry)
    keep: tl.constexpr  # keep(state, geometry)
    geometry: KernelArgument


class Walk(NamedTuple):
    """A way to cover a space."""

    route: Route
    grid: tuple[int, int]
    order: Ints
    width: int


def route(tile: Kernel, keep: Kernel, geometry: tuple) -> Route:
    return Route(constant(tile), constant(keep), geometry)


def block_size(count: int, width: int, on_gpu: int, *, interpreted: bool) -> int:
    """How many of `count` items of `width` elements a program takes. The interpreter pays per program."""
    if interpreted:
        return min(next_power_of_2(count), max(INTERPRETER_BLOCK // width, 1))
    return on_gpu


class Span(NamedTuple):
    """`total` items, dealt out to the programs in consecutive blocks."""

    total: int
    block: tl.constexpr
    index_type: tl.constexpr

    @property
    def programs(self) -> int:
        return cdiv(self.total, self.block.value)


def span(space: Space, total: int, width: int, per_thread: int = 0) -> Span:
    # Narrow vectors need more of them in flight to keep the memory busy.
    per_thread = per_thread or VECTORS_PER_THREAD * max(4 // width, 1)
    block = block_size(total, width, PROGRAM_THREADS * per_thread, interpreted=space.interpreted)
    return Span(total, constant(block), space.index_type)


@triton.jit
def span_items(items: Span) -> tl.tensor:
    return tl.program_id(0).to(items.index_type) * items.block + tl.arange(0, items.block)


@triton.jit
def span_tile(items: Span) -> tuple:
    index = span_items(items)[:, None]
    return index, index < items.total


@triton.jit
def consecutive_tile(geometry: tl.tuple) -> tuple:
    return span_tile(geometry.vectors)


def consecutive_walk(space: Space, keep: Kernel, geometry: KernelArgument) -> Walk:
    """Follows the output's memory. `geometry.vectors` deals its vectors out."""
    return Walk(route(consecutive_tile, keep, geometry), (geometry.vectors.programs, 1), space.order, space.width)


@triton.jit
def repeated_items(items: Span, TURNS: tl.constexpr) -> tuple:
    """The program's items once for each turn, end to end, and the turn of each."""
    slot = tl.arange(0, TURNS * items.block)
    return tl.program_id(0).to(items.index_type) * items.block + slot % items.block, slot // items.block


class Layout(NamedTuple):
    """Where one tensor keeps the elements of a walk."""

    runs: Steps
    lane_stride: int | tl.constexpr
    width: tl.constexpr
    straddles: tl.constexpr  # A vector may cross from one run into the next, so each element is located.
    repeats: tl.constexpr  # A vector's elements are one and the same.


def layout(shape: Ints, strides: Ints, order: Ints, width: int) -> Layout:
    inner, *outer = runs = runs_of(shape, strides, order)
    if inner.size % width:
        return Layout(steps(runs), *map(constant, (0, width, True, False)))
    runs = Run(inner.size // width, inner.stride * width), *outer
    return Layout(
        steps(runs, common_unit(runs, width)),
        step_constant(inner.stride),
        *map(constant, (width, False, inner.stride == 0)),
    )


@triton.jit
def locate_lanes(index: tl.tensor, lane: tl.tensor, place: Layout) -> tl.tensor:
    lane = lane.to(index.dtype)
    if place.straddles:
        offset = offset_of(index * place.width + lane, place.runs)
    elif place.repeats:
        offset = offset_of(index, place.runs)
    else:
        offset = offset_of(index, place.runs) + lane * place.lane_stride
    return offset


@triton.jit
def locate(index: tl.tensor, place: Layout) -> tl.tensor:
    return locate_lanes(index, tl.arange(0, place.width)[None, :], place)


@triton.jit
def lanes(WIDTH: tl.constexpr) -> tl.tensor:
    """A vector's lanes along the first axis, which Triton keeps within a thread. It spreads the last over threads."""
    return tl.arange(0, WIDTH)[:, None]


@triton.jit
def load(pointer: tl.tensor, tile: tl.tuple, place: Layout) -> tl.tensor:
    return widen(tl.load(pointer + locate(tile[0], place), tile[1]))


@triton.jit
def store(pointer: tl.tensor, tile: tl.tuple, place: Layout, value: tl.tensor) -> None:
    tl.store(pointer + locate(tile[0], place), narrow(value, pointer.dtype.element_ty), tile[1])
