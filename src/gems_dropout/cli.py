"""The `gems-dropout` command."""

import argparse
import contextlib
import os
import runpy
import sys
from pathlib import Path

from gems_dropout.backend.stats import stats_table
from gems_dropout.backend.switch import enable
from gems_dropout.check import check
from gems_dropout.recompute import recompute_outputs
from gems_dropout.runtime.device import INTERPRETED, has_gpu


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
    commands.add_parser("check", help="compare every op with stock on this machine")
    run = commands.add_parser("run", help="run an unchanged script with the backend on")
    run.add_argument("--recompute-outputs", action="store_true", help="rebuild dropout's outputs in backward")
    run.add_argument("--min-elements", type=_count, metavar="N", help="hand smaller GPU calls to stock")
    run.add_argument("script", type=_script)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the script").required = False
    return parser


def _restart_in_interpreter(argv: list[str]) -> None:
    """Triton chooses between its compiler and its interpreter on import, which has already happened."""
    print("gems-dropout: no GPU found, so the kernels run on the CPU in Triton's interpreter.", flush=True)
    os.execve(sys.executable, [sys.executable, "-m", "gems_dropout", *argv], os.environ | {"TRITON_INTERPRET": "1"})


def _run(options: argparse.Namespace) -> None:
    sys.argv = [options.script, *options.arguments]
    sys.path[0] = str(Path(options.script).resolve().parent)
    enable(min_elements=options.min_elements)
    try:
        with recompute_outputs() if options.recompute_outputs else contextlib.nullcontext():
            runpy.run_path(options.script, run_name="__main__")
    finally:
        print(f"\n{stats_table()}", flush=True)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    if not INTERPRETED and not has_gpu():
        _restart_in_interpreter(argv)
    if options.command == "check":
        return 0 if check() else 1
    _run(options)
    return 0
