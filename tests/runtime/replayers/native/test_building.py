"""Building and loading the native replayer. A stand-in compiler hands out the library that the suite has built."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.native import building, cache, compiler, loading
from helpers import output_of, run_python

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
        (self.folder / "c++.py").write_text(COMPILER.format(action=action.format(library=loading.module.__file__)))

    @property
    def env(self):
        compiler = shlex.join(map(str, [sys.executable, self.folder / "c++.py", self.log]))
        return {"CXX": compiler, "GEMS_DROPOUT_CACHE": str(self.folder / "a cache; $(false)")}

    @property
    def builds(self):
        return len(self.log.read_text().splitlines())

    @property
    def files(self):
        return [each for each in Path(self.env["GEMS_DROPOUT_CACHE"]).rglob("*") if each.is_file()]

    def run(self, *arguments, **env):
        result = run_python(*arguments, env=self.env | env)
        result.stderr = re.sub(r".*preparing for this step.*\n", "", result.stderr)  # as for a GPU's first kernels
        return result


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


@pytest.mark.parametrize("works", [True, False])
def test_eight_ranks_try_once_and_the_others_say_that_they_wait(machine, works):
    machine.install(WORKS.replace("sleep(1)", "sleep(3)") + "; sys.exit('plan.h:1: error')" * (not works))
    program = """
import multiprocessing, gems_dropout
def rank(number):
    barrier.wait()
    return gems_dropout.runtime.is_native()
context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
print(context.Pool(8).map(rank, range(8), chunksize=1))
"""
    result = machine.run("-c", program)
    assert (result.stdout, machine.builds, len(machine.files)) == (f"{[works] * 8}\n", 1, works)
    assert result.stderr.count("waiting for another process") == 7
    assert result.stderr.count("could not build it") == 8 * (not works)


def test_a_library_that_is_damaged_or_open_to_others_is_built_again(machine):
    def unloadable():
        library.write_text("no library")
        cache.seal(library)

    machine.install(WORKS.replace("time.sleep(1); ", ""))
    machine.run("-m", "gems_dropout", "build")
    (library,) = machine.files
    for builds, spoil in enumerate([lambda: os.truncate(library, 2**16), unloadable, lambda: library.chmod(0o666)], 2):
        spoil()
        assert (machine.run("-c", PROGRAM).stdout, machine.builds, machine.files) == ("True 1\n", builds, [library])


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A whole library in a new cache."""
    monkeypatch.setenv("GEMS_DROPOUT_CACHE", str(tmp_path / "cache"))
    library = cache.library_path(os.geteuid())
    cache.make_folder(library.parent)
    return Path(shutil.copy(loading.module.__file__, library))


@pytest.mark.parametrize("depth", range(3), ids=["library", "its folder", "the cache"])
def test_what_others_could_have_written_is_never_loaded(library, depth):
    part = [library, *library.parents][depth]
    assert cache.is_safe_to_load(library)
    part.chmod(0o757)
    assert not cache.is_safe_to_load(library)
    if depth:
        with pytest.raises(building.BuildError, match=f"other users can write to {re.escape(str(part))}:"):
            building.import_library()
    if os.geteuid() == cache.ROOT_USER:
        part.chmod(0o775)
        assert not cache.is_safe_to_load(library)
        part.chmod(0o755)
        os.chown(part, 54321, -1)
        assert not cache.is_safe_to_load(library)


def test_a_link_to_a_library_is_not_followed_and_a_sticky_cache_is_safe(library, tmp_path):
    library.parents[1].chmod(0o1777)
    assert cache.is_safe_to_load(library)
    library.symlink_to(library.rename(tmp_path / "elsewhere"))
    assert not cache.is_safe_to_load(library)


@pytest.mark.skipif(os.geteuid() != cache.ROOT_USER, reason="needs root")
def test_what_root_built_under_any_umask_serves_every_user(machine):
    with tempfile.TemporaryDirectory() as image:
        os.chmod(image, 0o755)
        environment = machine.env | {"GEMS_DROPOUT_CACHE": f"{image}/opt/cache"}
        run_python("-m", "gems_dropout", "build", env=environment, umask=0o077)
        # Python and the package may lie where only root can read them, so their part is done first.
        program = """
import grp, os, pwd
from gems_dropout.runtime.replayers.native import building
from gems_dropout.runtime.replayers.native import cache
cache.library_path = {user: cache.library_path(user) for user in (0, 54321)}.get
os.setuid(54321)
print(building.import_library().plan_count())
"""
        assert (output_of("-c", program, env=environment), machine.builds) == ("0\n", 1)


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
        (WORKS, {}, "gems_dropout.runtime.replayers.native.loading._passes_check = lambda module: False", "self-check"),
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
    assert len(machine.files) == (cause == "self-check")


def test_asking_for_python_is_quiet(machine):
    result = machine.run("-c", PROGRAM, GEMS_DROPOUT_NATIVE="0")
    assert (result.stdout, result.stderr, machine.builds) == ("False 1\n", "", 0)


def test_the_command_fails_with_the_compilers_message(machine):
    machine.install("sys.exit('plan.h:1: error: na\\u00efve')")
    result = machine.run("-m", "gems_dropout", "build")
    assert result.returncode == 1 and "plan.h:1: error: naïve" in result.stderr


def test_the_cache_tells_apart_all_that_changes_the_library(tmp_path, monkeypatch):
    paths = [cache.library_path(0)]
    monkeypatch.setattr(compiler, "SOURCES", shutil.copytree(compiler.SOURCES, tmp_path / "native"))
    assert cache.library_path(0) == paths[0]
    (compiler.SOURCES / "plan.h").write_text("")
    paths.append(cache.library_path(0))
    changes = [(torch, "__version__", "3.0"), (torch.version, "cuda", "11.1"), (torch.version, "cuda", "11.2")]
    for owner, name, value in [*changes, (torch_private, "USES_CXX11_ABI", False)]:
        monkeypatch.setattr(owner, name, value)
        paths.append(cache.library_path(0))
    assert len(set(paths)) == 6


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GEMS_DROPOUT_CACHE", "~/libraries")
    assert cache.library_path(0).parents[1] == tmp_path.resolve() / "libraries"
