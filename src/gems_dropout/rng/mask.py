"""A mask as the few bytes that regenerate it."""

from typing import Any, NamedTuple, Protocol

from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.runtime.plan import Draft, Drawn, TensorSpec, Unsigned
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import Space, Walk


class MaskPattern(Protocol):
    """The part of a mask that depends on shapes alone."""

    @property
    def strides(self) -> Ints:
        """How an element's position in the stream follows from its index; 0 along shared dimensions."""

    @property
    def start(self) -> int:
        """The position of the first element."""

    def walk(self, space: Space) -> Walk: ...


class RowPattern(MaskPattern, Protocol):
    def row_positions(self, shape: Ints, vector: int) -> tuple:
        """What `keep_rows` takes, for a mask that shares no dimension and a thread that loads `vector` elements."""


class MatrixPattern(Protocol):
    def bit_words(self, shape: Ints) -> tuple:
        """The stream's struct that `bit_words.py` describes, for a batch of matrices."""

    def reach(self, shape: Ints) -> int:
        """A bound on the indices that this computes."""


class State(NamedTuple):
    """Where a kernel gets its random numbers. What it does not need is None."""

    threshold: KernelArgument = None  # Without one, everything is kept.
    seed: KernelArgument = None
    offset: KernelArgument = None
    seed_ptr: KernelArgument = None  # In a graph, the generator's seed and the offset at which the replay began.
    offset_ptr: KernelArgument = None
    source_ptr: KernelArgument = None  # a key, the copy that an earlier call made, or a stored mask
    copy_ptr: KernelArgument = None  # receives what it takes to draw the same mask again


def reading_state(threshold: Unsigned, source: TensorSpec, copy: TensorSpec | None = None) -> State:
    # One variant of a kernel serves a word at any address.
    return State(threshold, source_ptr=source._replace(misalignment=8), copy_ptr=copy)


def drawing_state(draft: Draft, threshold: Unsigned, advance: int, copy: TensorSpec | None) -> State:
    """Make the plan reserve `advance` words of the generator's stream."""
    draft.advance = advance
    if draft.is_captured:
        addresses = {"seed_ptr": Drawn.SEED_ADDRESS, "offset_ptr": Drawn.OFFSET_ADDRESS}
        return State(threshold, offset=Drawn.OFFSET, copy_ptr=copy, **addresses)
    return State(threshold, Drawn.SEED, Drawn.OFFSET, copy_ptr=copy)


class Mask(NamedTuple):
    pattern: Any  # a `MaskPattern`, or for attention a `MatrixPattern`
    state: State
    held: tuple[TensorSpec, ...] = ()  # what a later plan needs for this mask, beside the call's draw
    scale: float = 1.0  # by which a fused kernel multiplies what is kept

    def again(self, *held: TensorSpec) -> "Mask":
        """This mask in a later plan, which has `held` among its arguments."""
        return Mask(self.pattern, reading_state(self.state.threshold, *held), scale=self.scale) if held else self


@triton.jit
def keep_rows(state: State, tile: tl.tuple, positions: tl.tuple) -> tl.tensor:
    """The mask of a row tile, from either stream."""
    return positions.keep(state, tile, positions)


@triton.jit
def read_word(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.uint64, bitcast=True)


@triton.jit
def write_once(pointer: tl.tensor, word: tl.tensor) -> None:
    tl.store(pointer, word.to(tl.int64, bitcast=True), (tl.program_id(0) == 0) & (tl.program_id(1) == 0))


@triton.jit
def draw_of(state: State) -> tuple:
    """The seed and offset that the call reserved."""
    if state.seed_ptr is not None:
        seed, offset = read_word(state.seed_ptr), read_word(state.offset_ptr) + state.offset.to(tl.uint64)
    else:
        seed, offset = state.seed.to(tl.uint64), state.offset.to(tl.uint64)
    return seed, offset
