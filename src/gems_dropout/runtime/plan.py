"""Plans: all that a call does, as data that either replayer can run.

A plan numbers its tensors in slots: first the call's arguments, then the buffers that it allocates.
"""

import ctypes
import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gems_dropout.runtime.language import Kernel
from gems_dropout.runtime.private.torch_private import is_fake

Ints = tuple[int, ...]

ALIGNMENT = 16  # bytes in the widest load
MAX_PLANS = 8192  # that a replayer keeps; the oldest goes first


class Chip(NamedTuple):
    """What a planner knows about a device. Stock lays out its random numbers by the first two."""

    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_bytes: int
    max_warps: int
    has_tf32: bool = True
    has_tensor_cores: bool = True  # that Triton uses
    is_nvidias: bool = True
    is_hopper: bool = True  # the kind on which kernels were timed
    interpreted: bool = False  # Each program then costs milliseconds, so tiles are large.


H100 = Chip(multiprocessors=132, threads_per_multiprocessor=2048, shared_memory_bytes=227 * 1024, max_warps=32)


class TensorSpec(NamedTuple):
    """A tensor without its memory. Among a kernel's arguments it stands for the tensor's address."""

    slot: int
    dtype: torch.dtype
    shape: Ints
    strides: Ints
    misalignment: int = 0  # the address modulo ALIGNMENT
    needs_grad: bool = False

    @classmethod
    def of_fake(cls, slot: int, tensor: torch.Tensor) -> "TensorSpec":
        """It has no address, and its sizes may be symbolic."""
        return cls(slot, tensor.dtype, tuple(tensor.shape), tensor.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


class Draw(NamedTuple):
    """A call's place in the generator's stream.

    A graph reads its seed and offset anew on each replay. During capture `seed` and `offset_address` therefore say
    where those lie, and `offset` counts from the graph's start.
    """

    seed: int = 0
    offset: int = 0
    offset_address: int = 0


NO_DRAW = Draw()


class Drawn(enum.Enum):
    """Among a kernel's arguments, a field of the call's `Draw`: its slot, counted from the end, and its type."""

    SEED = -3, None
    OFFSET = -2, None
    SEED_ADDRESS = -3, torch.int64
    OFFSET_ADDRESS = -1, torch.int64

    def __init__(self, slot: int, dtype: torch.dtype | None) -> None:
        self.slot, self.dtype = slot, dtype


class Unsigned(int):
    """A kernel argument of type uint64. A plain int is an index, and an int32 wherever it fits."""


def as_int64(word: int) -> int:
    """The number with the same 64 bits that a tensor can hold."""
    return (word + 2**63) % 2**64 - 2**63


class Launch(NamedTuple):
    """`arguments` holds `TensorSpec`s, `Drawn`s, numbers, `constant`s, None, and tuples of those."""

    kernel: Kernel
    grid: tuple[int, int]
    arguments: tuple
    warps: int = 4
    fuse_products: bool = False  # Fusing a product into a sum skips a rounding, which the bit-exact kernels need.
    registers: int | None = None  # the most for a thread, where a few more would cost a resident program


class AtenCall(NamedTuple):
    """An op of PyTorch that writes one of its arguments. A `TensorSpec` is a view from the start of its slot."""

    name: str
    overload: str
    arguments: dict[str, TensorSpec | float | list[int]]


class Counter(ctypes.c_int64):
    """A number that both replayers add to."""

    @property
    def address(self) -> int:
        return ctypes.addressof(self)


Tallies = tuple[tuple[Counter, int], ...]


class Derivative(NamedTuple):
    """The backward of a plan. Its arguments are the gradients of `outputs`, then the `saved` tensors.

    Both functions give a gradient, or None, for each of `inputs`.
    """

    inputs: tuple[TensorSpec | None, ...]
    outputs: tuple[TensorSpec, ...]
    saved: tuple[TensorSpec | None, ...]
    plan: Callable[..., "Plan"]  # plan(draft, *arguments)
    formula: Callable[..., Sequence[torch.Tensor | None]]  # formula(draw, *arguments), in differentiable operations


class Rebuild(NamedTuple):
    """How to make a plan's first result again."""

    input: TensorSpec
    held: tuple[TensorSpec, ...]
    plan: Callable[..., "Plan"]  # plan(draft, input, *held)
    formula: Callable[..., torch.Tensor]  # formula(draw, input, *held), which gives the same values in any layout


class Plan(NamedTuple):
    results: tuple[
        TensorSpec | Drawn | int | None, ...
    ]  # A `Drawn` seed or offset becomes an int64 scalar on the host.
    buffers: Sequence[TensorSpec] = ()
    launches: Sequence[Launch | AtenCall] = ()
    advance: int = 0  # of the generator's offset
    is_lasting: bool = True  # Otherwise the next such call is decided anew.
    first_slot: Callable[[torch.Generator | None], torch.Tensor] | None = None  # makes that slot's tensor on each run
    written: TensorSpec | None = None  # the argument that is changed in place
    derivative: Derivative | None = None
    rebuild: Rebuild | None = None
    tallies: Tallies = ()
    observer: Callable[[Draw, Sequence[torch.Tensor]], None] | None = None  # is shown the slots after each run
    fits_any_tensor: bool = False  # The arguments that are not tensors decide alone.
    # How many of the last launches run after autograd has saved. A checkpoint's recomputation may end before them.
    late_launches: int = 0
    draw_from: tuple[TensorSpec, ...] = ()  # two such scalars, which hold an earlier call's seed and offset
    condition: Callable[[], bool] | None = None  # An override asks before each run, and unless so calls stock.


class Draft:
    """A plan in the making."""

    def __init__(self, chip: Chip, device: torch.device, arguments: int, *, is_captured: bool = False) -> None:
        self.chip, self.device, self.is_captured = chip, device, is_captured
        self.advance = 0
        self.is_lasting = True
        self.first_slot: Callable[[torch.Generator | None], torch.Tensor] | None = None
        self.launches: list[Launch | AtenCall] = []
        self._early_launches: int | None = None
        self._buffers: list[TensorSpec] = []
        self._arguments = arguments

    def empty(self, dtype: torch.dtype, shape: Ints, strides: Ints) -> TensorSpec:
        buffer = TensorSpec(self._arguments + len(self._buffers), dtype, shape, strides)
        self._buffers.append(buffer)
        return buffer

    def end_saving(self) -> None:
        """No later launch writes what backward needs."""
        self._early_launches = len(self.launches)

    def finish(
        self,
        *results: TensorSpec | Drawn | int | None,
        written: TensorSpec | None = None,
        derivative: Derivative | None = None,
        rebuild: Rebuild | None = None,
    ) -> Plan:
        steps = self._buffers, self.launches, self.advance
        late = 0 if self._early_launches is None else len(self.launches) - self._early_launches
        return Plan(results, *steps, self.is_lasting, self.first_slot, written, derivative, rebuild, late_launches=late)


def spec_of(slot: int, tensor: torch.Tensor) -> TensorSpec:
    shape, needs_grad = tuple(tensor.shape), tensor.requires_grad and torch.is_grad_enabled()
    misalignment = 0 if is_fake(tensor) else tensor.data_ptr() % ALIGNMENT
    return TensorSpec(slot, tensor.dtype, shape, tensor.stride(), misalignment, needs_grad)
