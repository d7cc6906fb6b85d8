"""Turns the overrides on and off. Like the dispatcher, the switch is shared by all threads."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from gems_dropout.backend.override import Override
from gems_dropout.backend.record import Recorder
from gems_dropout.backend.table import OPS, select
from gems_dropout.runtime.device import INTERPRETED
from gems_dropout.runtime.locks import fork_safe_lock

# A training step with smaller tensors waits for the host, where stock is cheaper; see docs/performance.md.
DEFAULT_MIN_ELEMENTS = 2**24

Names = Iterable[str] | None
LogPath = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class _Request:
    ops: frozenset[str] = frozenset()
    record: bool = False
    once: bool = False
    path: LogPath = None
    min_elements: int | None = None

    def __post_init__(self) -> None:
        if self.min_elements is not None and (not isinstance(self.min_elements, int) or self.min_elements < 0):
            raise ValueError(f"min_elements must be None or a non-negative int, but got {self.min_elements!r}")

    def start_recording(self) -> Recorder | None:
        return Recorder(self.path, self.once) if self.record else None


@dataclasses.dataclass(eq=False)
class _Level:
    """The program's own setting, or that of one open `use_gems` block. The last level decides."""

    request: _Request
    recorder: Recorder | None = None

    def stop_recording(self) -> None:
        if self.recorder:
            self.recorder.close()


_lock = fork_safe_lock()
_levels = [_Level(_Request())]
overrides = {name: Override(op) for name, op in OPS.items()}


def _prepare(request: _Request) -> Recorder | None:
    """Everything that can fail, before anything changes."""
    for name in OPS:
        if name in request.ops:
            overrides[name].check_available()
    return request.start_recording()


def _apply() -> None:
    request = _levels[-1].request
    recorders = tuple(level.recorder for level in _levels if level.recorder)
    least = DEFAULT_MIN_ELEMENTS if request.min_elements is None else request.min_elements
    for name, override in overrides.items():
        override.recorders = recorders
        if name in request.ops:
            override.min_elements = 0 if INTERPRETED else least
            override.switch_on()
        else:
            override.switch_off()


def _replace(request: _Request) -> None:
    with _lock:
        recorder, level = _prepare(request), _levels[-1]
        level.stop_recording()
        level.request, level.recorder = request, recorder
        _apply()


def enable(
    *,
    unused: Names = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    min_elements: int | None = None,
) -> None:
    """Serve aten's dropout ops, except those named in `unused`, with Triton.

    `record` logs each served call to `path`, or with `once` only the first of each op. GPU calls of fewer than
    `min_elements` elements go to stock: 0 means never, and None means 2^24.
    """
    _replace(_Request(frozenset(OPS) - select("unused", unused), record, once, path, min_elements))


def only_enable(
    *,
    include: Iterable[str],
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    min_elements: int | None = None,
) -> None:
    """Like `enable`, for the ops in `include` alone."""
    _replace(_Request(select("include", include), record, once, path, min_elements))


def disable() -> None:
    """Give every op back to stock. Inside a `use_gems` block, this lasts until the block ends."""
    _replace(_Request())


class use_gems(contextlib.ContextDecorator):
    """`enable` for the length of a block. As in FlagGems, `include` wins over `exclude`, alias `unused`."""

    def __init__(
        self,
        exclude: Names = None,
        include: Names = None,
        record: bool = False,
        once: bool = False,
        path: LogPath = None,
        *,
        unused: Names = None,
        min_elements: int | None = None,
    ) -> None:
        others = frozenset(OPS) - select("exclude", exclude) - select("unused", unused)
        self._request = _Request(select("include", include) or others, record, once, path, min_elements)
        self._open: list[_Level] = []

    def __enter__(self) -> "use_gems":
        with _lock:
            level = _Level(self._request, _prepare(self._request))
            self._open.append(level)
            _levels.append(level)
            _apply()
        return self

    def __exit__(self, *exception: Any) -> None:
        with _lock:
            level = self._open.pop()
            _levels.remove(level)  # Blocks in different threads may end in any order.
            _apply()
            level.stop_recording()


def all_registered_keys() -> list[str]:
    """The aten names of the ops that are switched on."""
    return [name for name, override in overrides.items() if override.is_on]


def all_registered_ops() -> list[str]:
    """The names in `gems_dropout.ops` of the launchers behind those ops."""
    return list(dict.fromkeys("dropout" if key == "native_dropout" else key for key in all_registered_keys()))
