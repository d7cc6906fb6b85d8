"""The compiler's command for the native replayer."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import torch

from gems_dropout.runtime.private import torch_private

SOURCES = Path(__file__).parent


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def compiler_version() -> str:
    try:
        result = subprocess.run([*_compiler(), "--version"], capture_output=True, text=True, errors="replace")
    except OSError as error:
        return f"none, since {_compiler()[0]} cannot be run ({error.strerror})"
    return (result.stdout + result.stderr).partition("\n")[0]


def _compile_flags(*, with_cuda: bool) -> list[str]:
    return [
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch_private.USES_CXX11_ABI:d}",
        *["-DGEMS_WITH_CUDA"] * with_cuda,
    ]


def _link_flags(*, with_cuda: bool) -> list[str]:
    # Importing torch has loaded these by the time that ours is, wherever they then lie.
    libraries = ["c10", "torch_cpu", "torch_python", "dl", *["torch_cuda"] * with_cuda]
    return ["-shared", *(f"-l{name}" for name in libraries)]


def flags() -> list[str]:
    """All but the paths, which differ between an image and its users."""
    with_cuda = torch.version.cuda is not None
    return [*_compile_flags(with_cuda=with_cuda), *_link_flags(with_cuda=with_cuda)]


def compile_command(*, with_cuda: bool) -> list[str]:
    """The compiler with its flags and the source, without linking."""
    pytorch = Path(torch.__file__).parent
    includes = (pytorch / "include", pytorch / "include/torch/csrc/api/include", sysconfig.get_path("include"))
    return [
        *_compiler(),
        *_compile_flags(with_cuda=with_cuda),
        *(f"-isystem{directory}" for directory in includes),
        str(SOURCES / "module.cpp"),
    ]


def build_command(output: Path) -> list[str]:
    with_cuda = torch.version.cuda is not None
    linking = [f"-L{Path(torch.__file__).parent / 'lib'}", *_link_flags(with_cuda=with_cuda)]
    return [*compile_command(with_cuda=with_cuda), *linking, "-o", str(output)]
