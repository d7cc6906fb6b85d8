"""Which modules an `exclude` names. It takes each name that a report prints."""

import difflib
import fnmatch
from collections.abc import Collection, Iterable
from typing import Any

ROOT = "(the model)"


def checked(exclude: Any) -> list[str]:
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must hold modules' qualified names, but got {exclude!r}")
    return patterns


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def matches(pattern: str, names: Collection[str], model_name: str) -> list[str]:
    """A name that is exact wins. The command's table begins each name with `model_name`, which may stay there."""
    first, _, rest = pattern.partition(".")
    return _matches(pattern, names) or (_matches(rest, names) if first in (model_name, ROOT) else [])


def nearest(pattern: str, names: Collection[str]) -> str | None:
    """For one that matches nothing."""
    if _matches(anywhere := f"*.{pattern}", names):
        return anywhere
    endings = {name.rpartition(".")[2] for name in names if "." in name}
    close = difflib.get_close_matches(pattern, {*names, *endings}, 1)
    return None if not close else close[0] if close[0] in names else f"*.{close[0]}"


def no_match(pattern: str, suggestion: str | None) -> str:
    return f"{pattern!r}, which matches no module's name" + (f". Did you mean {suggestion!r}?" if suggestion else "")
