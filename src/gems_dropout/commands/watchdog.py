"""`watchdog.py PID` ends that process and all below it if its own standard input closes without a word.

`gems-dropout run` holds that input, so a command that is killed leaves no job on the GPU. It needs Linux's /proc, and
imports nothing but the standard library.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

GRACE_SECONDS = 5


def _parents() -> dict[int, int]:
    """Of each process that still runs."""
    found: dict[int, int] = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent, *_ = file.read_bytes().rpartition(b")")[2].split()
            found |= {int(file.parent.name): int(parent)} if state != b"Z" else {}
    return found


def _with_descendants(roots: set[int]) -> set[int]:
    parents = _parents()
    family = roots & parents.keys()
    while children := {child for child, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def _send(number: int, processes: set[int]) -> None:
    for each in processes:
        with contextlib.suppress(OSError):
            os.kill(each, number)


def end(job: int) -> None:
    _send(signal.SIGTERM, family := _with_descendants({job}))
    deadline = time.monotonic() + GRACE_SECONDS
    while (family := _with_descendants(family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    _send(signal.SIGKILL, family)


if __name__ == "__main__" and not sys.stdin.read():
    end(int(sys.argv[1]))
