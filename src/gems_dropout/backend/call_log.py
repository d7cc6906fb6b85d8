"""The log of served calls that `record=True` asks for."""

import logging
import os
from pathlib import Path


class Recorder:
    """Appends FlagGems' lines to one file, and leaves the program's own logging alone."""

    def __init__(self, path: str | os.PathLike[str] | None, once: bool) -> None:
        file = Path.home() / ".gems_dropout" / "oplist.log" if path is None else Path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
        self._handler = logging.FileHandler(file, delay=True)
        self._handler.setFormatter(logging.Formatter("[%(levelname)s] %(name)s: %(message)s"))
        self._once = once
        self._seen: set[str] = set()

    def log(self, op: str) -> None:
        if not (self._once and op in self._seen):
            self._seen.add(op)
            message = f"GEMS {op.upper()}"
            self._handler.handle(logging.LogRecord(f"gems_dropout.ops.{op}", logging.DEBUG, "", 0, message, (), None))

    def close(self) -> None:
        self._handler.close()
