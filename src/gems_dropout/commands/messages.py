"""What `gems-dropout run` tells a job's processes, and what each of them reports back."""

import dataclasses
import json
import os
import urllib.parse
from pathlib import Path

from gems_dropout.backend.stats import OpStats
from gems_dropout.fusion.report import Site

VARIABLE = "PYTHON_GEMS_DROPOUT_JOB"  # DeepSpeed passes a variable to other nodes only if it starts like this.


@dataclasses.dataclass(frozen=True)
class Options:
    fuse: bool = False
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


@dataclasses.dataclass(frozen=True)
class ProcessReport:
    ops: dict[str, OpStats]
    sites: list[Site]
    is_interpreted: bool
    lack: str | None  # why nothing could be served

    @property
    def has_calls(self) -> bool:
        is_counted = any(op.triton_calls or op.stock_calls for op in self.ops.values())
        return is_counted or any(site.fused_calls or site.unfused_calls for site in self.sites)

    def write(self, file: Path) -> None:
        unfinished = file.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(dataclasses.asdict(self)))
        unfinished.replace(file)

    @classmethod
    def read(cls, file: Path) -> "ProcessReport":
        fields = json.loads(file.read_text())
        fields["ops"] = {name: OpStats(**op) for name, op in fields["ops"].items()}
        fields["sites"] = [Site(**site) for site in fields["sites"]]
        return cls(**fields)
