"""The `gems-dropout` command."""

import argparse
import os
import sys
from pathlib import Path

from gems_dropout.commands.build import build
from gems_dropout.commands.check import check
from gems_dropout.commands.run import run_script
from gems_dropout.runtime.targets import target


def _script(name: str) -> str:
    if not Path(name).exists():
        raise argparse.ArgumentTypeError(f"no such file: {name}")
    return name


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a non-negative integer, but got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gems-dropout", description="Triton dropout with stock PyTorch's bits.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the native replayer now, for an image or a cluster")
    commands.add_parser("check", help="compare every op with stock on this machine")
    run = commands.add_parser("run", help="run an unchanged script with the backend on")
    run.add_argument("--recompute-outputs", action="store_true", help="rebuild dropout's outputs in backward")
    run.add_argument("--min-elements", type=_count, metavar="N", help="hand smaller calls to stock")
    run.add_argument("script", type=_script)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script").required = False
    return parser


def _restart_in_interpreter(argv: list[str]) -> None:
    """Triton chooses between its compiler and its interpreter on import, which has already happened."""
    print("gems-dropout: no GPU found, so the kernels run on the CPU in Triton's interpreter.", flush=True)
    os.execve(sys.executable, [sys.executable, "-m", "gems_dropout", *argv], os.environ | {"TRITON_INTERPRET": "1"})


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    if options.command == "build":
        return 0 if build() else 1
    if not target.is_present():
        _restart_in_interpreter(argv)
    if options.command == "check":
        return 0 if check() else 1
    run_script(
        options.script, options.arguments, min_elements=options.min_elements, recomputes=options.recompute_outputs
    )
    return 0
