"""The `gems-dropout` command."""

import argparse
import importlib.machinery
import importlib.util
import os
import shutil
import sys

from gems_dropout.commands.build import build
from gems_dropout.commands.check import check
from gems_dropout.commands.messages import Options, say
from gems_dropout.commands.run import run
from gems_dropout.runtime import language
from gems_dropout.runtime.targets import target
from gems_dropout.version import __version__

MIN_ELEMENTS, EXCLUDE = "--min-elements", "--exclude"
FOR_FUSE = ("exclude", "even_at_zero", "skip_dropped", "inductor")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a non-negative integer, but got {text}")
    return int(text)


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    """The command's, and that of `run`."""
    parser = argparse.ArgumentParser(prog="gems-dropout", description="Triton dropout with stock PyTorch's bits.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="compile the native replayer now, for an image or a cluster")
    commands.add_parser("check", help="describe this machine, and compare every op with stock on it")
    of_run = commands.add_parser(
        "run",
        help="run an unchanged job with the backend on in each of its Python processes",
        usage="%(prog)s [options] (script.py | -m module | -- command) [arguments]",
    )
    of_run.add_argument("--attention", action="store_true", help="run the dropout inside SDPA in Triton too")
    of_run.add_argument("--fuse", action="store_true", help="fuse each model when it is first called")
    of_run.add_argument(EXCLUDE, action="append", default=[], metavar="NAME", help="leave these modules unfused")
    of_run.add_argument("--even-at-zero", action="store_true", help="fuse LoRA layers that drop nothing too")
    of_run.add_argument("--skip-dropped", action="store_true", help="never compute what stochastic depth drops")
    of_run.add_argument("--inductor", action="store_true", help="compile the fused blocks, for the quickest steps")
    of_run.add_argument("--compare", action="store_true", help="time the job's first steps with stock and with us")
    of_run.add_argument("--compiled", action="store_true", help="give torch.compile eager's masks and our kernels")
    of_run.add_argument("--recompute-outputs", action="store_true", help="rebuild dropout's outputs in backward")
    of_run.add_argument(MIN_ELEMENTS, type=_count, metavar="N", help="let smaller calls fall back to stock")
    return parser, of_run


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments and the job's. argparse would interpret some of the job's, and drop a `--`."""
    if argv[:1] != ["run"]:
        return argv, []
    at = 1
    while at < len(argv) and argv[at].startswith("-") and argv[at] != "--" and not argv[at].startswith("-m"):
        at += 2 if any(each.startswith(argv[at]) for each in (MIN_ELEMENTS, EXCLUDE)) else 1
    return argv[:at], argv[at:]


def _has_module(name: str) -> bool:
    """Only its top level is looked for, since that runs none of its code."""
    top = name.partition(".")[0]
    return bool(top and (importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top)))


def _command_for(job: list[str], parser: argparse.ArgumentParser) -> list[str]:
    match job:
        case [] | ["--"] | ["-m"]:
            parser.error("name a script, -m and a module, or -- and a command")
        case ["-m", module, *_]:
            return [sys.executable, *job] if _has_module(module) else parser.error(f"no such module: {module}")
        case ["--", script, *_] if script.endswith(".py") and os.path.isfile(script):
            return [sys.executable, *job]
        case ["--", name, *_]:
            return job[1:] if shutil.which(name) else parser.error(f"no such command: {name}")
    if not os.path.exists(job[0]):
        parser.error(f"no such file: {job[0]}" + ". Put -- before a command" * bool(shutil.which(job[0])))
    return [sys.executable, *job]


def _check_in_interpreter() -> None:
    """Triton chooses between its compiler and its interpreter on import, which has already happened."""
    say("gems-dropout: no GPU found, so the kernels run on the CPU in Triton's interpreter.")
    os.execve(sys.executable, [sys.executable, "-m", "gems_dropout", "check"], os.environ | {"TRITON_INTERPRET": "1"})


def main(argv: list[str] | None = None) -> int:
    ours, job = _split(sys.argv[1:] if argv is None else argv)
    parser, of_run = _parsers()
    options = vars(parser.parse_args(ours))
    match options.pop("command"):
        case "run":
            for name in [] if options["fuse"] else filter(options.get, FOR_FUSE):
                of_run.error(f"--{name.replace('_', '-')} needs --fuse")
            return run(_command_for(job, of_run), Options(**options))
        case "build":
            return 0 if build() else 1
    if not (language.absence or target.is_present()):
        _check_in_interpreter()
    return 0 if check() else 1
