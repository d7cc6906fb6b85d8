"""Tells the user of long waits, on stderr and from the first rank alone.

It starts no thread, since the Python replayer could not draw beside one. So long work calls `tick` now and then.
"""

import collections
import contextlib
import os
import sys
import time
from collections.abc import Iterator

import torch

from gems_dropout.runtime.wording import counted

QUIET_SECONDS = 2  # of waiting, after which a first line comes
LINE_SECONDS = 5  # between later ones
TICK_SECONDS = 0.25
PAUSE_SECONDS = 1  # without a wait, after which the next one starts anew

waits_begun = 0  # in this process


def is_first_rank() -> bool:
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not torch.distributed.get_rank() if has_ranks else os.environ.get("RANK", "0") == "0"


def say(message: str, *, from_any_rank: bool = False) -> None:
    if from_any_rank or is_first_rank():
        with contextlib.suppress(OSError):
            print(f"gems_dropout: {message}", file=sys.stderr, flush=True)


class _Spell:
    """Waits that follow each other closely."""

    def __init__(self, now: float) -> None:
        self.began = self.ended = now
        self.due, self.done = now + QUIET_SECONDS, collections.Counter[str]()


_spell = _Spell(-PAUSE_SECONDS)
_open: list[str] = []


def tick() -> None:
    """Within `preparing`."""
    _spell.ended = now = time.monotonic()
    if now >= _spell.due:
        _spell.due = now + LINE_SECONDS
        done = " and ".join(counted(count, each) for each, count in _spell.done.items())
        say(f"preparing for this step: {done} so far, in {now - _spell.began:.0f} s")


@contextlib.contextmanager
def preparing(noun: str) -> Iterator[None]:
    """Around compiling or capturing one such thing."""
    global _spell, waits_begun
    waits_begun += 1
    if (now := time.monotonic()) - _spell.ended > PAUSE_SECONDS and not _open:
        _spell = _Spell(now)
    _open.append(noun)
    _spell.done[noun] += 1
    try:
        yield
    finally:
        _open.remove(noun)
        tick()
