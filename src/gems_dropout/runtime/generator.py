"""Reserves Philox counters on PyTorch's own generator."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import AnyGenerator, target

# Python then reads an offset and writes it back, and one of stock's ops could draw in between.
PYTHON_TAKES_TWO_STEPS = target.has_stock and not hasattr(torch.Generator, "philox_state")

reserve_natively: Callable[[torch.Generator, int], tuple[int, int]] | None = None  # once that replayer is loaded
_lock = fork_safe_lock()
_CPU = torch.device("cpu")  # Reading a device's type formats a new string each time.


def reserve(device: torch.device, increment: int, generator: AnyGenerator | None = None) -> tuple[int, int]:
    """The seed and offset of `increment` words per thread, a multiple of 4. Ask `may_collide` first."""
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
    with _lock:
        start = source.get_offset()
        source.set_offset((start + increment) % 2**64)
        return source.initial_seed(), start


def has_other_threads() -> bool:
    """One that waits for the backward pass that we are in does not count."""
    frames = sys._current_frames()  # `threading` misses those that it did not start.
    del frames[threading.get_ident()]
    if frames and torch_private.in_backward():
        return len(frames) > 1 or not torch_private.waits_for_backward(*frames.values())
    return bool(frames)


def may_collide(device: torch.device) -> bool:
    """Whether another thread could get the offset that `reserve` gives now."""
    if not PYTHON_TAKES_TWO_STEPS or reserve_natively:
        return False
    frame = torch_private.checkpoint_frame()[0] if in_checkpoint() else None
    if frame is None:
        return has_other_threads()
    # A recomputation has to take its forward's way, and comes by the same offsets.
    answers = vars(frame).setdefault("gems_dropout_answers", {})
    return answers.setdefault(target.default_generator(device).get_offset(), has_other_threads())


def stocks_generator(device: torch.device) -> torch.Generator:
    """The one that PyTorch's own ops draw from, under the interpreter too."""
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def position(device: torch.device) -> tuple | None:
    """What `rewind` takes. None while a CUDA graph is being captured, when it is not known."""
    if device.type == "cpu":
        return torch.default_generator.get_state(), [each.offset for each in getattr(target, "emulated", ())]
    return None if device.type != "cuda" or target.is_capturing(device) else (stocks_generator(device).get_offset(),)


def rewind(device: torch.device, to: Any) -> None:
    if device.type != "cpu":
        stocks_generator(device).set_offset(*to)
        return
    torch.default_generator.set_state(to[0])
    for emulated, offset in zip(getattr(target, "emulated", ()), to[1], strict=False):
        emulated.offset = offset


@contextlib.contextmanager
def rewound_on_error(device: torch.device) -> Iterator[None]:
    """Undo whatever the block drew from the device's generator if the block raises."""
    before = position(device)
    try:
        yield
    except Exception:
        if before:
            rewind(device, before)
        raise
