"""`gems-dropout run`: an unchanged script with the backend on."""

import contextlib
import runpy
import sys
from pathlib import Path

from gems_dropout.backend.stats import stats_table
from gems_dropout.backend.switch import enable
from gems_dropout.recompute.scope import recompute_outputs


def run_script(script: str, arguments: list[str], *, min_elements: int | None, recomputes: bool) -> None:
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    enable(min_elements=min_elements)
    try:
        with recompute_outputs() if recomputes else contextlib.nullcontext():
            runpy.run_path(script, run_name="__main__")
    finally:
        print(f"\n{stats_table()}", flush=True)
