"""Turns the overrides on and off. Like the dispatcher, the switch is shared by all threads."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

from gems_dropout.backend.call_log import Recorder
from gems_dropout.backend.override import AttentionOverride, DropoutOverride, Override
from gems_dropout.compiled import draws
from gems_dropout.fusion.compiling import hook
from gems_dropout.runtime import language
from gems_dropout.runtime.locks import fork_safe_lock
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.runtime.targets import target, warn_of_lack
from gems_dropout.stock import recomputation, rivals
from gems_dropout.stock.table import ATTENTION_OPS, OPS, select

_ALL_OPS = frozenset(OPS)

Names = Iterable[str] | None
LogPath = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class _Request:
    dropout_ops: frozenset[str] = frozenset()
    record: bool = False
    once: bool = False
    path: LogPath = None
    min_elements: int | None = None
    compiled: bool = False
    attention: bool = False

    @functools.cached_property
    def ops(self) -> frozenset[str]:
        return self.dropout_ops.union(ATTENTION_OPS) if self.attention else self.dropout_ops

    def __post_init__(self) -> None:
        for name in ("compiled", "attention"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, but got {getattr(self, name)!r}")
        if self.min_elements is not None and (not isinstance(self.min_elements, int) or self.min_elements < 0):
            raise ValueError(f"min_elements must be None or a non-negative int, but got {self.min_elements!r}")

    def start_recording(self) -> Recorder | None:
        return Recorder(self.path, self.once) if self.record else None


@dataclasses.dataclass(eq=False)
class _Level:
    """The program's own setting, or that of one open `use_gems` block. The level that was set last decides."""

    request: _Request
    recorder: Recorder | None = None
    thread: int | None = None  # that opened the block
    hooks: torch_private.Hooks | None = None  # under which it did

    def stop_recording(self) -> None:
        if self.recorder:
            self.recorder.close()


_lock = fork_safe_lock()
_program = _Level(_Request())
_levels = [_program]
overrides: dict[str, Override] = {name: DropoutOverride(op) for name, op in OPS.items()}
overrides |= {name: AttentionOverride(op) for name, op in ATTENTION_OPS.items()}
_ALL_PLACES = frozenset().union(*[override.places for override in overrides.values()])


def _warn_of_ceding(ops: set[str]) -> None:
    message = (
        f"gems_dropout: another library has registered a kernel that takes the calls of {' and '.join(sorted(ops))}"
    )
    warnings.warn(f"{message}, so those are left to it.", RuntimeWarning, stacklevel=4)


announce_ceding: Callable[[set[str]], None] = _warn_of_ceding


def _cede(ops: set[str]) -> None:
    with _lock:
        in_use = {name for name in ops - rivals.ceded if any(name in level.request.ops for level in _levels)}
        if in_use:
            announce_ceding(in_use)
            rivals.ceded.update(in_use)
            forget_plans()
            _apply(is_for_a_block=True)
        for name in ops:
            overrides[name].unregister()  # An idle one would pass its calls to stock, and not to the new kernel.


def _load(request: _Request) -> None:
    if request.ops:
        loading.is_native()
    if request.compiled:
        hook.install()


def _start_late() -> None:
    """The overrides were registered without the native replayer, which has to see stock's kernels."""
    with _lock:
        for override in overrides.values():
            override.switch_off(may_idle=True)
            override.unregister()
        for level in _levels:
            _load(level.request)
        _apply(is_for_a_block=False)


def _prepare(request: _Request) -> Recorder | None:
    """Everything that can fail, before anything changes."""
    if torch_private.any_overridden(_ALL_PLACES):
        for name, override in overrides.items():
            if name in request.ops:
                override.check_available()
    if not target.lack():
        _load(request)
    elif request.ops:
        warn_of_lack("enable() does nothing")
        target.when_a_gpu_starts(_start_late)
    recorder = request.start_recording()
    if request.ops and not language.absence:
        rivals.watch_registrations(_cede)
    if rivals.ceded & request.ops:
        rivals.ceded.difference_update(request.ops)
        forget_plans()
    return recorder


def _apply(*, is_for_a_block: bool) -> None:
    """Blocks come and go in every step, so the native overrides, which cost next to nothing, idle between them."""
    request, is_native = _levels[-1].request, loading.module is not None
    recorders = tuple([level.recorder for level in _levels if level.recorder])
    ops = request.ops - rivals.ceded
    hook.served = ops & _ALL_OPS if request.compiled else frozenset()
    draws.logs = [each.log for each in recorders]
    least = request.min_elements
    if least is None:
        least = 0 if is_native else target.python_min_elements
    for name, override in overrides.items():
        if name in ops and not language.absence:
            override.switch_on(least, recorders)
        else:
            override.switch_off(may_idle=is_native and is_for_a_block)


def _innermost_of_this_thread(levels: list[_Level]) -> _Level | None:
    me = threading.get_ident()
    return next((level for level in reversed(levels) if level.thread == me), None)


def _replace(request: _Request) -> None:
    with _lock:
        recorder, level = _prepare(request), _innermost_of_this_thread(_levels) or _program
        level.stop_recording()
        level.request, level.recorder = request, recorder
        _levels.remove(level)
        _levels.append(level)
        _apply(is_for_a_block=False)


def _open(request: _Request) -> _Level:
    with _lock:
        level = _Level(request, _prepare(request), threading.get_ident(), torch_private.saved_tensor_hooks())
        _levels.append(level)
        _apply(is_for_a_block=True)
        return level


def _close(level: _Level) -> None:
    with _lock:
        _levels.remove(level)  # Blocks in different threads may end in any order.
        _apply(is_for_a_block=True)
        level.stop_recording()


@contextlib.contextmanager
def _opened(request: _Request) -> Iterator[None]:
    level = _open(request)
    try:
        yield
    finally:
        _close(level)


def switched_off() -> contextlib.AbstractContextManager:
    """A block in which stock runs, whatever was set before."""
    return _opened(_Request())


def _setting_outside(hooks: torch_private.Hooks | None) -> Callable[[], contextlib.AbstractContextManager]:
    request = next(level.request for level in reversed(_levels) if level.hooks != hooks)
    return lambda: (
        contextlib.nullcontext()
        if _levels[-1].request is request
        else _opened(dataclasses.replace(request, record=False))
    )


recomputation.setting_outside = _setting_outside


def enable(
    *,
    unused: Names = None,
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    min_elements: int | None = None,
    compiled: bool = False,
    attention: bool = False,
) -> None:
    """Serve aten's dropout ops, except those named in `unused`, with Triton.

    `record` logs each served call to `path`, or with `once` only the first of each op. Calls of fewer than
    `min_elements` elements go to stock. None means 0, or 2^24 where the Python replayer runs on a GPU. With
    `compiled`, what `torch.compile` compiles from now on drops the elements that eager PyTorch drops, and has our
    kernels for attention and LoRA. With `attention`, calls of SDPA that drop are served too, on stock's masks but with
    other rounding.
    """
    _replace(_Request(_ALL_OPS - select("unused", unused), record, once, path, min_elements, compiled, attention))


def only_enable(
    *,
    include: Iterable[str],
    record: bool = False,
    once: bool = False,
    path: LogPath = None,
    min_elements: int | None = None,
    compiled: bool = False,
    attention: bool = False,
) -> None:
    """Like `enable`, for the ops in `include` alone."""
    _replace(_Request(select("include", include), record, once, path, min_elements, compiled, attention))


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
        compiled: bool = False,
        attention: bool = False,
    ) -> None:
        others = _ALL_OPS - select("exclude", exclude) - select("unused", unused)
        ops = select("include", include) or others
        self._request = _Request(ops, record, once, path, min_elements, compiled, attention)
        self._open: list[_Level] = []

    def __enter__(self) -> "use_gems":
        self._open.append(_open(self._request))
        return self

    def __exit__(self, *exception: object) -> None:
        with _lock:
            level = _innermost_of_this_thread(self._open) or self._open[-1]
            self._open.remove(level)
            _close(level)


def taken_ops() -> set[str]:
    """Those whose calls another library's kernels take already."""
    names = [name for name, override in overrides.items() if torch_private.any_overridden(override.places)]
    return set().union(*map(rivals.reaching, names))


def all_registered_keys() -> list[str]:
    """The aten names of the ops that are switched on."""
    return [name for name, override in overrides.items() if override.is_on]


def all_registered_ops() -> list[str]:
    """The names in `gems_dropout.ops` of the launchers behind those ops."""
    keys = [key for key in all_registered_keys() if key in OPS]
    return list(dict.fromkeys("dropout" if key == "native_dropout" else key for key in keys))
