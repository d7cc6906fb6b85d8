"""What `gems-dropout run` tells a job's processes, what each of them reports back, and how we print."""

import contextlib
import dataclasses
import json
import os
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from gems_dropout.backend.stats import OpStats, Stats
from gems_dropout.fusion.reporting.sites import Site

VARIABLE = "PYTHON_GEMS_DROPOUT_JOB"  # DeepSpeed passes a variable to other nodes only if it starts like this.


def say(text: str) -> None:
    """On stderr, and past Python's buffer, whose failing at exit would change the status if a pipe were closed."""
    with contextlib.suppress(OSError), open(2, "w", errors="replace", closefd=False) as stderr:
        print(text, file=stderr)


@dataclasses.dataclass(frozen=True)
class Options:
    attention: bool = False
    fuse: bool = False
    exclude: Sequence[str] = ()
    even_at_zero: bool = False
    skip_dropped: bool = False
    inductor: bool = False
    compare: bool = False
    compiled: bool = False
    recompute_outputs: bool = False
    min_elements: int | None = None
    reports: str | None = None  # the folder for them

    def as_environment(self) -> dict[str, str]:
        """Quoted, since some launchers put the environment into a shell command."""
        return {VARIABLE: urllib.parse.quote(json.dumps(vars(self)), safe="")}

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(**json.loads(urllib.parse.unquote(os.environ.get(VARIABLE, "{}"))))

    @property
    def label(self) -> str:
        names = ("attention", "fuse", "even_at_zero", "skip_dropped", "inductor", "recompute_outputs")
        chosen = [name for name in names if getattr(self, name)]
        return " ".join(["gems-dropout", *[f"--{name.replace('_', '-')}" for name in chosen]])


@dataclasses.dataclass(frozen=True)
class ProcessReport:
    ops: Stats
    sites: list[Site]
    bytes_not_saved: int  # in one step
    unmatched: dict[str, str | None]  # what `--exclude` names in none of its models, with the nearest name
    # What its steps have shown, or why they show nothing. None if it has printed a finished one's outcome.
    unfinished_comparison: str | None
    is_interpreted: bool
    lack: str | None  # why nothing could be served
    ceded: list[str]  # the ops that were left to the job's own kernels

    @property
    def has_calls(self) -> bool:
        is_counted = any(op.triton_calls or op.stock_calls for op in self.ops.values())
        return is_counted or any(site.fused_calls or site.unfused_calls or site.eval_calls for site in self.sites)

    def write(self, file: Path) -> None:
        unfinished = file.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps(vars(self), default=vars))
        unfinished.replace(file)

    @classmethod
    def read(cls, file: Path) -> "ProcessReport":
        fields = json.loads(file.read_text())
        fields["ops"] = Stats({name: OpStats(**op) for name, op in fields["ops"].items()})
        fields["sites"] = [Site(**site) for site in fields["sites"]]
        return cls(**fields)
