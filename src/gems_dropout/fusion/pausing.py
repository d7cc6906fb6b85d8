"""Lets every fused module run its own code for a while, as a comparison with stock needs."""

import contextlib
from collections.abc import Iterator

pauses: list[object] = []  # that are open, for all threads


@contextlib.contextmanager
def fusion_paused() -> Iterator[None]:
    pauses.append(own := object())
    try:
        yield
    finally:
        pauses.remove(own)
