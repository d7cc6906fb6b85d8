"""`gems-dropout run`: an unchanged job, with the backend on in each of its Python processes."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from gems_dropout.commands.messages import Options, ProcessReport, say
from gems_dropout.commands.signals import Relay, end_like
from gems_dropout.commands.summary import summary
from gems_dropout.comparing.rounds import LEAST_STEPS, STEPS

STARTUP = Path(__file__).with_name("startup")
WATCHDOG = Path(__file__).with_name("watchdog.py")
STRAGGLER_SECONDS = 10
CANNOT_EXECUTE = 126  # as in a shell


def _environment(options: Options) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **options.as_environment()}


def _is_lost(lock: Path, deadline: float) -> bool:
    """Whether its process ends without a report. One that has nothing to report removes its lock."""
    report = lock.with_suffix(".json")
    if report.exists():
        return False
    try:
        with open(lock) as noted, filelock.FileLock(lock, max(deadline - time.monotonic(), 0)):
            return os.fstat(noted.fileno()).st_nlink > 0 and not report.exists()
    except FileNotFoundError:
        return False
    except filelock.Timeout:
        return not report.exists()


def _collect(folder: Path) -> tuple[list[ProcessReport], int]:
    """The reports, and how many are missing. Lightning's first rank, for one, may exit before the others."""
    deadline = time.monotonic() + STRAGGLER_SECONDS
    lost = sum(_is_lost(lock, deadline) for lock in list(folder.glob("*.lock")))
    return [ProcessReport.read(file) for file in sorted(folder.glob("*.json"))], lost


@contextlib.contextmanager
def _watched(job: subprocess.Popen) -> Iterator[None]:
    """The watchdog has a session of its own, so that no signal to the job's group ends it."""
    if sys.platform != "linux":
        yield
        return
    command, quiet = [sys.executable, "-I", "-S", str(WATCHDOG), str(job.pid)], subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as dog:
        yield
        dog.communicate(b"The job has ended.")


def run(command: list[str], options: Options) -> int:
    """The job's exit status."""
    if os.pathsep in str(STARTUP):
        folder = STARTUP.parents[1]
        say(f"gems-dropout: PYTHONPATH cannot hold the {os.pathsep!r} in {folder}. Install the package elsewhere.")
        return CANNOT_EXECUTE
    if options.compare:
        say(f"gems-dropout: comparing with stock takes {STEPS} steps, and {LEAST_STEPS} give a rough figure.")
    temporary = tempfile.TemporaryDirectory(prefix="gems-dropout-", ignore_cleanup_errors=True)
    with Relay().listening() as relay, temporary as reports_folder:
        options = dataclasses.replace(options, reports=reports_folder)
        try:
            job = subprocess.Popen(command, env=_environment(options), close_fds=False)
        except OSError as error:
            say(f"gems-dropout: cannot run {command[0]}: {error.strerror}")
            return CANNOT_EXECUTE
        with _watched(job):
            status = relay.wait_for(job)
        reports, lost = _collect(Path(reports_folder))
    # A job that goes well kills idle helpers too, such as Inductor's.
    is_loss_expected = status == 0 and any(report.has_calls for report in reports)
    say(f"\n{summary(reports, options, lost=0 if is_loss_expected else lost)}")
    return end_like(status)
