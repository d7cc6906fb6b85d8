"""Passes signals on to a job, and each of them once."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
PASSED_ON = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
WITNESS_SECONDS = 0.25
POLL_SECONDS = 0.05


class Relay:
    """Ctrl-C and schedulers signal the whole process group, job included. A second SIGINT would cut its clean-up short.

    An idle process in the group tells the cases apart: it dies only if the signal went to all.
    """

    def __init__(self) -> None:
        self.job: subprocess.Popen | None = None
        self._early: list[int] = []
        self._witness = self._new_witness()

    @staticmethod
    def _new_witness() -> subprocess.Popen:
        command = [sys.executable, "-I", "-S", "-c", "import sys; sys.stdin.read()"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _went_to_all(self) -> bool:
        try:
            self._witness.wait(WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self._witness.communicate()
        self._witness = self._new_witness()
        return True

    def _pass_on(self, number: int, frame: Any = None) -> None:
        went_to_all = self._went_to_all()
        if self.job is None:
            self._early.append(number)
        elif self.job.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                has_left_the_group = os.name == "posix" and os.getpgid(self.job.pid) != os.getpgrp()
                if has_left_the_group or not went_to_all:
                    self.job.send_signal(number)

    def wait_for(self, job: subprocess.Popen) -> int:
        self.job = job
        for number in self._early:
            job.send_signal(number)
        while job.poll() is None:
            time.sleep(POLL_SECONDS)  # A blocking wait would sleep through a signal that one of torch's threads took.
        return job.returncode

    @contextlib.contextmanager
    def listening(self) -> Iterator["Relay"]:
        """A signal that is ignored, as under `nohup`, stays so for the job."""
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: self._witness.communicate())
            for number in PASSED_ON if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, self._pass_on))
            yield self


def end_like(status: int) -> int:
    """Our exit status, for a job's `returncode`. A shell ends a script only if Ctrl-C killed the command."""
    if -status in PASSED_ON and threading.current_thread() is threading.main_thread():
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return 128 - status if status < 0 else status
