"""Every Python of a `gems-dropout run` job imports this as it starts, since its folder is first on PYTHONPATH.

It waits for the process to import torch. That Python may be older than ours, or lack the package.
"""

import importlib
import os
import sys

TYPE_CHECKING = False  # `typing` would slow every start.
if TYPE_CHECKING:
    from typing import Any

PACKAGE = "gems_dropout"


class _Waiter:
    """An import finder that lets the others find torch and the package, and steps in once they have run."""

    def __init__(self) -> None:
        self._importing = 0

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("torch", PACKAGE):
            return None
        spec = self._found_by_others(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            self._follow(spec.loader, name)
        return spec

    def _found_by_others(self, name: str) -> "Any":
        others = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        return next(filter(None, (each.find_spec(name, None) for each in others)), None)

    def _follow(self, loader: "Any", name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: "Any") -> None:
            if module.__name__ != name or self not in sys.meta_path:
                return execute(module)
            self._importing += 1
            try:
                execute(module)
            finally:
                self._importing -= 1
            if not self._importing:  # Otherwise the package is importing torch, and has yet to finish.
                self._join()

        loader.exec_module = exec_module

    def _join(self) -> None:
        has_package = self._found_by_others(PACKAGE) is not None
        sys.meta_path.remove(self)
        try:
            if has_package:
                importlib.import_module(PACKAGE + ".commands.job").join()
        except Exception as error:
            sys.stderr.write("gems-dropout: process " + str(os.getpid()) + " runs without us: " + repr(error) + "\n")


def _run_the_hidden_sitecustomize() -> None:
    """If there is none, Python ignores the error, as it does at any other start."""
    folder = os.path.dirname(__file__)
    places = [at for at, entry in enumerate(sys.path) if entry == folder]
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    del sys.modules[__name__]
    try:
        importlib.import_module(__name__)
    finally:
        sys.path.insert(places[0], folder)


sys.meta_path.insert(0, _Waiter())
_run_the_hidden_sitecustomize()
