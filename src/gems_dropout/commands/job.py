"""What `gems-dropout run` does inside each process of a job, once that has imported torch."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import uuid
from pathlib import Path
from typing import Any

import filelock

from gems_dropout.backend.stats import reset_stats, stats
from gems_dropout.backend.switch import enable
from gems_dropout.commands.messages import Options, ProcessReport
from gems_dropout.commands.summary import summary
from gems_dropout.fusion.automatic import AutomaticFusion
from gems_dropout.recompute.scope import recompute_outputs
from gems_dropout.runtime.targets import target


class _Process:
    def __init__(self, options: Options, lack: str | None) -> None:
        self._options, self._lack = options, lack
        self._fusion = AutomaticFusion() if options.fuse and not lack else None
        self._locks: list[filelock.BaseFileLock] = []  # A forked child must not release its parent's.
        self._file: Path | None = None
        self._sign_in()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_from_zero)
        # In a child that it has forked, multiprocessing forgets all finalizers.
        multiprocessing.util.register_after_fork(self, _Process._report_at_exit)

    def _sign_in(self) -> None:
        """The lock is held until the process ends, which lets the command wait for it."""
        folder, self._file = self._options.reports, None
        if folder and os.path.isdir(folder):
            file = Path(folder, f"{uuid.uuid4().hex}.json")
            with contextlib.suppress(OSError):
                self._locks.append(filelock.FileLock(file.with_suffix(".lock"), thread_local=False))
                self._locks[-1].acquire()
                self._file = file
        self._report_at_exit()

    def _start_from_zero(self) -> None:
        reset_stats()
        if self._fusion:
            self._fusion.reset_counts()
        self._sign_in()

    def _report_at_exit(self) -> None:
        # Unlike `atexit`, this also runs in multiprocessing's forked children.
        multiprocessing.util.Finalize(None, self._report, exitpriority=0)
        is_pool_worker = "PoolWorker" in multiprocessing.current_process().name
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_pool_worker and is_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._report_and_end)  # That is how `with Pool()` ends its workers.

    def _report_and_end(self, number: int, frame: Any) -> None:
        self._report()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def _report(self) -> None:
        sites = self._fusion.sites() if self._fusion else []
        report = ProcessReport(stats(), sites, is_interpreted=not target.has_stock, lack=self._lack)
        with contextlib.suppress(OSError):
            if self._file:
                return report.write(self._file)
        if report.has_calls:  # It runs on another machine, or has outlived the command.
            print(f"\n{summary([report], self._options)}", flush=True)


def _say_once_that_kernels_are_interpreted(reports: str | None) -> None:
    with contextlib.suppress(OSError):
        if reports:
            Path(reports, "interpreted").touch(exist_ok=False)
        print("gems-dropout: the kernels run on the CPU, in Triton's slow interpreter.", file=sys.stderr)


def _recompute_until_exit() -> None:
    if threading.current_thread() is threading.main_thread():
        block = contextlib.ExitStack()
        block.enter_context(recompute_outputs())
        atexit.register(block.close)
    else:
        print("gems-dropout: --recompute-outputs is off, since the main thread did not import torch.", file=sys.stderr)


@functools.cache
def join() -> _Process:
    options, lack = Options.from_environment(), target.lack()
    if not lack:
        enable(min_elements=options.min_elements, compiled=options.compiled)
    if not target.has_stock:
        _say_once_that_kernels_are_interpreted(options.reports)
    process = _Process(options, lack)
    if options.recompute_outputs and not lack:
        _recompute_until_exit()
    return process
