"""What `gems-dropout run` does inside each process of a job, once that has imported torch."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import filelock
import torch

from gems_dropout.backend import switch
from gems_dropout.backend.stats import reset_stats, stats
from gems_dropout.commands.messages import Options, ProcessReport, say
from gems_dropout.commands.summary import summary
from gems_dropout.comparing.optimizers import NO_STEPS, JobComparison
from gems_dropout.comparing.results import Comparison, Side
from gems_dropout.comparing.rounds import Rounds
from gems_dropout.fusion.automatic import AutomaticFusion
from gems_dropout.fusion.settings import Settings
from gems_dropout.recompute.scope import current_scope, recompute_outputs
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.progress import is_first_rank
from gems_dropout.runtime.targets import target
from gems_dropout.stock import rivals
from gems_dropout.stock.counters import counters
from gems_dropout.stock.fused_calls import bytes_not_saved
from gems_dropout.stock.table import OPS, SDPA


class _Recomputing:
    """`recompute_outputs()` around all that the main thread does."""

    def __init__(self) -> None:
        self._block = contextlib.ExitStack()
        self._block.enter_context(recompute_outputs())
        atexit.register(self._block.close)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Hooks can be left only where they are the innermost."""
        is_left = current_scope() is not None
        if is_left:
            self._block.close()
        try:
            yield
        finally:
            if is_left:
                self._block.enter_context(recompute_outputs())


def _recomputing() -> _Recomputing | None:
    if threading.current_thread() is threading.main_thread():
        return _Recomputing()
    say("gems-dropout: --recompute-outputs is off, since the main thread did not import torch.")
    return None


def _bytes_not_saved_in_a_step() -> int:
    """The mean for a backward pass, which frees what was saved. A reentrant checkpoint has passes of its own."""
    total = bytes_not_saved.value + sum(op.bytes_not_saved + op.output_bytes_not_saved for op in stats().values())
    passes = total and torch_private.backward_passes()
    return passes and total // passes


def _announce(result: Comparison) -> None:
    if is_first_rank():
        say(f"gems-dropout: {result}." if result.stock_ms is None else f"\ngems-dropout: a step of this job\n{result}")


class _Process:
    def __init__(self, options: Options, lack: str | None) -> None:
        self._options, self._lack = options, lack
        self._fusion: AutomaticFusion | None = None
        self._comparison: JobComparison | None = None
        self._steps_before_fork = 0
        if lack:
            target.when_a_gpu_starts(self._switch_on_late)
        else:
            self._switch_on(options)
        self._locks: list[filelock.BaseFileLock] = []  # A forked child must not release its parent's.
        self._file: Path | None = None
        self._sign_in()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_from_zero)
        # In a child that it has forked, multiprocessing forgets all finalizers.
        multiprocessing.util.register_after_fork(self, _Process._report_at_exit)

    def _switch_on_late(self) -> None:
        try:
            self._switch_on(self._options)
            self._lack = None
        except Exception as error:  # It would end the job's first use of its GPU.
            self._lack = str(error)

    def _switch_on(self, options: Options) -> None:
        switch.announce_ceding = lambda ops: None  # The summary says so.
        taken = switch.taken_ops()
        switch.enable(
            unused=taken & OPS.keys(),
            min_elements=options.min_elements,
            compiled=options.compiled,
            attention=options.attention and SDPA not in taken,
        )
        rivals.ceded.update(taken)
        if options.fuse:
            settings = Settings(options.even_at_zero, options.skip_dropped, options.inductor)
            self._fusion = AutomaticFusion(settings, options.exclude)
        recomputing = _recomputing() if options.recompute_outputs else None
        if options.compare:
            ours = Side(options.label, None if options.inductor else "--fuse " * (not options.fuse) + "--inductor")
            rounds = Rounds(ours, recomputing.suspended if recomputing else contextlib.nullcontext)
            self._comparison = JobComparison(rounds, _announce)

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
        bytes_not_saved.value = 0
        self._steps_before_fork = self._comparison.steps_done if self._comparison else 0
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

    def _report_and_end(self, number: int, frame: FrameType | None) -> None:
        self._report()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    @property
    def _has_trained(self) -> bool:
        return self._comparison is not None and self._comparison.steps_done > self._steps_before_fork

    def _unfinished_comparison(self) -> str | None:
        if not self._comparison:
            return f"nothing was compared, because {self._lack}."
        if self._steps_before_fork and not self._has_trained:  # The steps and their GPU are its parent's.
            return NO_STEPS
        try:
            return self._comparison.so_far()
        except torch.AcceleratorError:
            return "nothing was compared, because the job's GPU failed."

    def _gathered(self) -> ProcessReport:
        fusion, unfinished = self._fusion, self._unfinished_comparison()
        return ProcessReport(
            ops=stats(),
            sites=fusion.sites() if fusion else [],
            bytes_not_saved=_bytes_not_saved_in_a_step(),
            unmatched=fusion.unmatched if fusion else {},
            unfinished_comparison=unfinished,
            is_interpreted=not target.has_stock,
            lack=self._lack,
            ceded=sorted(rivals.ceded & counters.keys()),
        )

    def _hand_in(self, report: ProcessReport, file: Path) -> None:
        """A DataLoader starts new workers in every epoch, so one that has nothing to tell leaves nothing."""
        is_a_worker = multiprocessing.parent_process() is not None
        if report.has_calls or self._has_trained or ((report.sites or report.ceded) and not is_a_worker):
            return report.write(file)
        if not is_a_worker:
            report.write(file.with_name("idle.json"))
        return file.with_suffix(".lock").unlink()

    def _report(self) -> None:
        report = self._gathered()
        with contextlib.suppress(OSError):
            if self._file:
                return self._hand_in(report, self._file)
        if report.has_calls:  # It runs on another machine, or has outlived the command.
            say(f"\n{summary([report], self._options)}")


def _say_once_that_kernels_are_interpreted(reports: str | None) -> None:
    with contextlib.suppress(OSError):
        if reports:
            Path(reports, "interpreted").touch(exist_ok=False)
        say("gems-dropout: the kernels run on the CPU, in Triton's slow interpreter.")


@functools.cache
def join() -> _Process:
    options = Options.from_environment()
    if not target.has_stock:
        _say_once_that_kernels_are_interpreted(options.reports)
    return _Process(options, target.lack())
