"""`gems-dropout run`: an unchanged job, with the backend on in each of its Python processes."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import filelock

from gems_dropout.commands.messages import Options, ProcessReport
from gems_dropout.commands.signals import Relay, end_like
from gems_dropout.commands.summary import summary

STARTUP = Path(__file__).with_name("startup")
STRAGGLER_SECONDS = 10
CANNOT_EXECUTE = 126  # as in a shell


def _environment(options: Options) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **options.as_environment()}


def _collect(folder: Path) -> tuple[list[ProcessReport], int]:
    """The reports, and how many are missing. Lightning's first rank, for one, may exit before the others."""
    deadline, files = time.monotonic() + STRAGGLER_SECONDS, set()
    for lock in list(folder.glob("*.lock")):
        files.add(file := lock.with_suffix(".json"))
        if not file.exists():
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(lock, max(deadline - time.monotonic(), 0)):
                pass
    reported = set(folder.glob("*.json"))
    return [ProcessReport.read(file) for file in sorted(reported)], len(files - reported)


def run(command: list[str], options: Options) -> int:
    """The job's exit status."""
    temporary = tempfile.TemporaryDirectory(prefix="gems-dropout-", ignore_cleanup_errors=True)
    with Relay().listening() as relay, temporary as folder:
        options = dataclasses.replace(options, reports=folder)
        try:
            job = subprocess.Popen(command, env=_environment(options), close_fds=False)
        except OSError as error:
            print(f"gems-dropout: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
            return CANNOT_EXECUTE
        status = relay.wait_for(job)
        reports, lost = _collect(Path(folder))
    # A job that goes well kills idle helpers too, such as Inductor's.
    is_loss_expected = status == 0 and any(report.has_calls for report in reports)
    print(f"\n{summary(reports, options, lost=0 if is_loss_expected else lost)}", flush=True)
    return end_like(status)
