"""Reserves Philox counters on PyTorch's own generator."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import torch

from gems_dropout.runtime.device import Capacity, capacity, current_device, is_gpu
from gems_dropout.runtime.locks import fork_safe_lock

# Reading an offset and writing it back are two calls, and another thread may draw in between.
generator_lock = fork_safe_lock()


@dataclasses.dataclass
class EmulatedGenerator:
    """Stands in for a GPU's generator."""

    seed: int
    offset: int
    capacity: Capacity

    def initial_seed(self) -> int:
        return self.seed

    def get_offset(self) -> int:
        return self.offset

    def set_offset(self, offset: int) -> None:
        self.offset = offset


class _Substitute(threading.local):
    generator: EmulatedGenerator | None = None


emulated: list[EmulatedGenerator] = []  # for all threads, as a GPU's generator is
_substitute = _Substitute()


@contextlib.contextmanager
def substituted(generator: EmulatedGenerator) -> Iterator[EmulatedGenerator]:
    """Make this thread alone draw from `generator`."""
    _substitute.generator = generator
    try:
        yield generator
    finally:
        _substitute.generator = None


def drawing_capacity(device: torch.device) -> Capacity:
    """The capacity of the GPU whose stream `device` follows."""
    return emulated[-1].capacity if emulated else capacity(device)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if is_gpu(device) else torch.default_generator


def _current_generator(device: torch.device) -> torch.Generator | EmulatedGenerator:
    return _substitute.generator or (emulated[-1] if emulated else default_generator(device))


def reserve(device: torch.device, increment: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """The seed and offset of `increment` words per thread, a multiple of 4, that no other call gets."""
    source = generator or _current_generator(device)
    if not is_gpu(device) and isinstance(source, torch.Generator):
        # The CPU generator has no offset, so each call takes a whole seed from it.
        seed = torch.empty((), dtype=torch.int64, device=device).random_(-(2**63), None, generator=source)
        return int(seed) % 2**64, 0
    with generator_lock:
        offset = source.get_offset()
        source.set_offset((offset + increment) % 2**64)
        return source.initial_seed(), offset


def philox_backend_seed_offset(increment: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """Return the generator's `(seed, offset)`, and advance it by `increment` rounded up to a multiple of 4."""
    if increment < 0:
        raise ValueError(f"increment must not be negative, but got {increment}")
    device = current_device() if generator is None else generator.device
    return reserve(device, -(-increment // 4) * 4, generator)


@contextlib.contextmanager
def rewound_on_error(device: torch.device) -> Iterator[None]:
    """Undo whatever the block drew from the device's generator if the block raises."""
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield
    except Exception:
        generator.set_state(state)
        raise


@contextlib.contextmanager
def borrowed(device: torch.device) -> Iterator[torch.Generator | EmulatedGenerator]:
    """Lend the device's Philox generator to this thread, and take back what the block draws."""
    source = _current_generator(device)
    with generator_lock:
        offset = source.get_offset()
        try:
            yield source
        finally:
            source.set_offset(offset)
