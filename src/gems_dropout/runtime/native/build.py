"""Compiles the native replayer into a cache, once for each PyTorch, Python and version of its source."""

import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import filelock
import torch

from gems_dropout.runtime import torch_private

SOURCES = Path(__file__).parent


class BuildError(RuntimeError):
    """Its first line gives the cause, and the rest is the compiler's output."""


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler_version() -> str:
    try:
        result = subprocess.run([*_compiler(), "--version"], capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"none, since {_compiler()[0]} cannot be run ({error.strerror})"
    return (result.stdout + result.stderr).partition("\n")[0]


def compiler_command(*, with_cuda: bool) -> list[str]:
    """The compiler with its flags and the source, without linking."""
    pytorch = Path(torch.__file__).parent
    includes = (pytorch / "include", pytorch / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    return [
        *_compiler(),
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch_private.USES_CXX11_ABI:d}",
        *["-DGEMS_WITH_CUDA"] * with_cuda,
        *(f"-isystem{directory}" for directory in includes),
        str(SOURCES / "module.cpp"),
    ]


def library_path() -> Path:
    digest = hashlib.sha256(torch.version.git_version.encode())
    for source in [*sorted(SOURCES.glob("*.h")), SOURCES / "module.cpp", Path(__file__)]:
        digest.update(source.read_bytes())
    cache = os.environ.get("GEMS_DROPOUT_CACHE") or Path(torch.hub.get_dir()).with_name("gems_dropout")
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    return Path(cache, f"torch-{torch.__version__}-{digest.hexdigest()[:16]}", f"gems_dropout_native{suffix}")


def _compile(library: Path) -> None:
    with_cuda = torch.version.cuda is not None
    # Importing torch has loaded these by the time that ours is, wherever they then lie.
    libraries = ["c10", "torch_cpu", "torch_python", "dl", *["torch_cuda"] * with_cuda]
    linking = ["-shared", f"-L{Path(torch.__file__).parent / 'lib'}", *(f"-l{name}" for name in libraries)]
    # The compiler of a killed build may still be writing its own file.
    unfinished = library.with_name(f"{os.getpid()}.unfinished")
    command = [*compiler_command(with_cuda=with_cuda), *linking, "-o", str(unfinished)]
    print(f"gems_dropout: building the native replayer in {library.parent}", file=sys.stderr, flush=True)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BuildError(f"{command[0]} could not build it\n{result.stdout}{result.stderr}")
    unfinished.replace(library)


def build() -> Path:
    """The library, compiled now unless the cache has it."""
    if torch.version.hip:
        raise BuildError("it does not support ROCm")
    library = library_path()
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            # The system releases this lock when its holder dies.
            with filelock.FileLock(library.with_name("build.lock")):
                if not library.exists():
                    _compile(library)
    except OSError as error:
        raise BuildError(f"it needs a C++ compiler and a writable cache: {error}") from error
    return library
