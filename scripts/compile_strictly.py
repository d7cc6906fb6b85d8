"""Compiles the native replayer with and without its CUDA half, which even a CPU build of PyTorch has headers for."""

import subprocess
import sys

from gems_dropout.runtime.replayers.native.compiler import compile_command

STRICT = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]


if __name__ == "__main__":
    for with_cuda in (True, False):
        if subprocess.run([*compile_command(with_cuda=with_cuda), *STRICT]).returncode:
            sys.exit(f"The native replayer does not compile cleanly {'with' if with_cuda else 'without'} CUDA.")
