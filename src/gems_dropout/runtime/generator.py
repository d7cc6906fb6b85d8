"""Reserves Philox counters on PyTorch's own generator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.targets import target

# Where reading an offset and writing it back are two calls, our other draws hold this too.
generator_lock = fork_safe_lock()
reserve_natively: Callable[[torch.Generator, int], tuple[int, int]] | None = None  # once that replayer is loaded
_CPU = torch.device("cpu")  # Reading a device's type formats a new string each time.


def reserve(device: torch.device, increment: int, generator: Any = None) -> tuple[int, int]:
    """The seed and offset of `increment` words per thread, a multiple of 4, that no other call gets."""
    source = generator or target.default_generator(device)
    if isinstance(source, torch.Generator):
        if device == _CPU:
            # The CPU generator has no offset, so each call takes a whole seed from it.
            seed = torch.empty((), dtype=torch.int64, device=device).random_(-(2**63), None, generator=source)
            return int(seed) % 2**64, 0
        if reserve_natively:
            return reserve_natively(source, increment)
    if hasattr(source, "philox_state"):
        if target.is_capturing(device):
            raise RuntimeError("the generator's offset is not known during graph capture")
        seed, offset, _ = source.philox_state(increment)
        return int(seed) % 2**64, int(offset) % 2**64
    with generator_lock:
        start = source.get_offset()
        source.set_offset((start + increment) % 2**64)
        return source.initial_seed(), start


def philox_backend_seed_offset(increment: int, generator: torch.Generator | None = None) -> tuple[int, int]:
    """Return the generator's `(seed, offset)`, and advance it by `increment` rounded up to a multiple of 4."""
    if increment < 0:
        raise ValueError(f"increment must not be negative, but got {increment}")
    device = target.current_device() if generator is None else generator.device
    return reserve(device, -(-increment // 4) * 4, generator)


@contextlib.contextmanager
def rewound_on_error(device: torch.device) -> Iterator[None]:
    """Undo whatever the block drew from the device's generator if the block raises."""
    generator = torch.default_generator if device.type == "cpu" else target.default_generator(device)
    state = generator.get_state()
    try:
        yield
    except Exception:
        generator.set_state(state)
        raise
