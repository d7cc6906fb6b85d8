"""Every use of a private Triton name, each with a public route to fall back on."""

from collections.abc import Callable
from typing import Any

# Called as `start(stream, *arguments)`.
Starter = Callable[..., None]


def starter(compiled: Any, grid: tuple[int, int]) -> Starter:
    """Load `compiled` on the current device and return the cheapest way to start it on `grid`."""
    columns, rows = grid
    public = compiled[columns, rows, 1]
    try:
        run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    except AttributeError:
        return lambda stream, *arguments: public(*arguments, stream=stream)
    # The three Nones are the profiling hooks and their metadata, which take half the public route's time.
    return lambda stream, *arguments: run(columns, rows, 1, stream, function, metadata, None, None, None, *arguments)
