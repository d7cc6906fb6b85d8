"""Imports the native replayer from the cache, after building it if no library there will do."""

import contextlib
import importlib.util
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from gems_dropout.runtime import progress
from gems_dropout.runtime.replayers.native import cache, compiler


class BuildError(RuntimeError):
    """Its first line gives the cause, and the rest is the compiler's output."""


def _imported(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("gems_dropout_native", library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cached(library: Path) -> ModuleType | None:
    try:
        return _imported(library) if cache.is_safe_to_load(library) else None
    except ImportError:
        return None


@contextlib.contextmanager
def _turn_to_build(folder: Path) -> Iterator[None]:
    """A failure reaches those who are waiting through the lock's file, which only they can still read."""
    import fcntl  # which Windows lacks

    lock = folder / "build.lock"
    with lock.open("a+", encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # The system releases it when its holder dies.
        except BlockingIOError:
            progress.say(f"waiting for another process, which is building the native replayer in {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if failure := file.read():
            raise BuildError(failure)
        try:
            yield
        except BuildError as error:
            lock.unlink(missing_ok=True)
            file.write(str(error))
            raise
        lock.unlink(missing_ok=True)


def _built(library: Path) -> ModuleType:
    # The compiler of a killed build may still be writing its own file.
    unfinished = library.with_name(f"{os.getpid()}.unfinished")
    command = compiler.build_command(unfinished)
    progress.say(f"building the native replayer in {library.parent}", from_any_rank=True)
    library.unlink(missing_ok=True)
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", umask=0o022)
        if result.returncode:
            raise BuildError(f"{command[0]} could not build it\n{result.stdout}{result.stderr}")
        cache.seal(unfinished)
        return _imported(unfinished.replace(library))
    except OSError as error:
        raise BuildError(f"it needs a C++ compiler: {error}") from error
    except ImportError as error:
        library.unlink()
        raise BuildError(f"what {command[0]} built does not work with this PyTorch: {error}") from error
    finally:
        for leftover in library.parent.glob("*.unfinished"):
            leftover.unlink(missing_ok=True)


def import_library() -> ModuleType:
    """This user's, or root's as in an image, or a new one."""
    if torch.version.hip or os.name != "posix":
        raise BuildError("it does not support ROCm or Windows")
    library = cache.library_path(os.geteuid())
    if module := _cached(library) or _cached(cache.library_path(cache.ROOT_USER)):
        return module
    try:
        cache.make_folder(library.parent)
        if exposed := cache.exposed_part(library.parent):
            raise BuildError(f"other users can write to {exposed}: set GEMS_DROPOUT_CACHE to a folder of your own")
        with _turn_to_build(library.parent):
            return _cached(library) or _built(library)
    except OSError as error:
        raise BuildError(f"it needs a writable cache: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            library.parent.rmdir()  # if it is empty
