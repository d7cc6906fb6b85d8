"""Building and loading the native replayer. A stand-in compiler hands out the library that the suite has built."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from gems_dropout.runtime.native import build
from helpers import run_python

pytestmark = [pytest.mark.native, pytest.mark.once]

COMPILER = """
import pathlib, shutil, sys, time
with open(sys.argv[1], "a") as log:
    log.write("started\\n")
{action}
"""
WORKS = "time.sleep(1); shutil.copy({library!r}, sys.argv[-1])"
PROGRAM = """
import torch, gems_dropout
for _ in range(2):
    gems_dropout.enable(min_elements=0)
torch.dropout(torch.ones(8, device=gems_dropout.device), 0.5, True)
print(gems_dropout.runtime.is_native(), gems_dropout.stats()["dropout"].triton_calls)
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.log = folder, folder / "log"
        self.log.touch()
        self.install(WORKS)

    def install(self, action):
        (self.folder / "c++.py").write_text(COMPILER.format(action=action.format(library=str(build.build()))))

    @property
    def env(self):
        compiler = shlex.join(map(str, [sys.executable, self.folder / "c++.py", self.log]))
        return {"CXX": compiler, "GEMS_DROPOUT_CACHE": str(self.folder / "a cache; $(false)")}

    @property
    def builds(self):
        return len(self.log.read_text().splitlines())

    def run(self, *arguments, **env):
        return run_python(*arguments, env=self.env | env)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_it_is_built_once_and_says_so_in_one_line(machine):
    first, second = machine.run("-m", "gems_dropout", "build"), machine.run("-c", PROGRAM)
    assert (first.returncode, first.stderr.count("\n"), first.stderr.count("building")) == (0, 1, 1)
    assert (second.stdout, second.stderr, machine.builds) == ("True 1\n", "", 1)


def test_importing_eval_and_dispatched_ops_build_nothing_and_an_explicit_call_does(machine):
    program = f"""
import os, torch, gems_dropout
x, key = torch.ones(8, device=gems_dropout.device), torch.tensor([1], device=gems_dropout.device)
gems_dropout.functional.dropout(x, training=False)
through_op = torch.ops.gems_dropout.dropout(x, key, 0.5, "inverted", [1], 0)
gems_dropout.disable()
print(os.path.getsize({str(machine.log)!r}), torch.equal(gems_dropout.functional.dropout(x, key=1), through_op))
"""
    assert (machine.run("-c", program).stdout, machine.builds) == ("0 True\n", 1)


def test_eight_ranks_build_once(machine):
    program = """
import multiprocessing, gems_dropout
def rank(number):
    barrier.wait()
    return gems_dropout.runtime.is_native()
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
print(context.Pool(8).map(rank, range(8), chunksize=1))
"""
    assert (machine.run("-c", program).stdout, machine.builds) == (f"{[True] * 8}\n", 1)


def test_a_killed_build_blocks_nobody(machine):
    machine.install("pathlib.Path(sys.argv[-1]).write_text('half'); time.sleep(600)")
    command = [sys.executable, "-m", "gems_dropout", "build"]
    with subprocess.Popen(command, env=os.environ | machine.env, start_new_session=True) as killed:
        try:
            while not machine.builds and killed.poll() is None:
                time.sleep(0.1)
            killed.kill()  # Its compiler lives on.
            machine.install(WORKS)
            assert (machine.run("-c", PROGRAM).stdout, machine.builds) == ("True 1\n", 2)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(killed.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("action", "env", "prelude", "cause"),
    [
        (WORKS, {"CXX": "no-such-compiler"}, "", "no-such-compiler"),
        (WORKS, {"GEMS_DROPOUT_CACHE": os.path.join(__file__, "cache")}, "", "writable cache"),
        ("sys.exit('plan.h:1: error')", {}, "", "could not build"),
        ("pathlib.Path(sys.argv[-1]).write_text('no library')", {}, "", "does not work with this PyTorch"),
        (WORKS, {}, "gems_dropout.runtime.native.loading._passes_check = lambda module: False", "self-check"),
        (WORKS, {}, "import torch; torch.version.hip = '6.4'", "ROCm"),
    ],
    ids=["no compiler", "no cache", "error", "broken library", "self-check", "ROCm"],
)
def test_otherwise_python_replays_and_one_warning_gives_the_cause(machine, action, env, prelude, cause):
    machine.install(action)
    program = (
        f"import gems_dropout\n{prelude}\ngems_dropout.runtime.is_native()\nimport torch; torch.version.hip = None"
    )
    result = machine.run("-W", "always::RuntimeWarning", "-c", program + PROGRAM, **env)
    assert result.stdout == "False 1\n"
    assert result.stderr.count("RuntimeWarning") == 1 and cause in result.stderr


def test_asking_for_python_is_quiet(machine):
    result = machine.run("-c", PROGRAM, GEMS_DROPOUT_NATIVE="0")
    assert (result.stdout, result.stderr, machine.builds) == ("False 1\n", "", 0)


def test_the_command_fails_with_the_compilers_message(machine):
    machine.install("sys.exit('plan.h:1: error: na\\u00efve')")
    result = machine.run("-m", "gems_dropout", "build")
    assert result.returncode == 1 and "plan.h:1: error: naïve" in result.stderr


def test_the_cache_tells_pytorch_versions_and_sources_apart(tmp_path, monkeypatch):
    paths = [build.library_path()]
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "native"))
    assert build.library_path() == paths[0]
    (build.SOURCES / "plan.h").write_text("")
    paths.append(build.library_path())
    monkeypatch.setattr(torch, "__version__", "3.0")
    assert len({*paths, build.library_path()}) == 3
