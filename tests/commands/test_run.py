"""`gems-dropout run`. Where it can, a test calls `cli.main` and runs a job without torch, which starts quickly."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import venv

import pytest

from gems_dropout import cli
from helpers import ON_GPU, ROOT, output_of

pytestmark = pytest.mark.once

PRELUDE = """
import os, sys, torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
def drop(times=1):
    for _ in range(times):
        torch.dropout(torch.ones(64, device=DEVICE), 0.5, True)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """`run(*arguments, **files)` gives the status, stdout and stderr, in a folder that holds those Python files."""
    monkeypatch.chdir(tmp_path)
    (temporary := tmp_path / "temporary files; $(exit)").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def run(*arguments, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        status = cli.main(["run", *map(str, arguments)])
        assert not list(temporary.iterdir())
        return status, *capfd.readouterr()

    return run


def counts(output):
    """The processes, and dropout's served and handed-back calls."""
    assert output.count("why stock") == 1
    found = re.search(r"calls of (\d+) process.*^dropout +(\d+) +(\d+) ", output, re.MULTILINE | re.DOTALL)
    return tuple(map(int, found.groups()))


FORMS = [["job.py"], ["-m", "job"], ["--", sys.executable, "job.py"], ["--", "job.py"], ["--min", "0", "job.py"]]


@pytest.mark.parametrize("form", FORMS, ids=["script", "module", "command", "script after --", "abbreviated option"])
def test_arguments_and_status_pass_through_and_torch_stays_unimported(run, form):
    job = "import json, sys, neighbour; print(json.dumps([__name__, sys.argv[1:], sorted(sys.modules)])); sys.exit(7)"
    arguments = ["--", "--help", "--fuse", "-m", "a b", "$HOME; `id`", "", "*", "é"]
    status, output, errors = run(*form, *arguments, job=job, neighbour="")
    name, received, modules = json.loads(output.splitlines()[0])
    assert (status, name, received, errors) == (7, "__main__", arguments, "")
    assert not {"torch", "triton", "gems_dropout"} & set(modules)
    assert "no call was served: no process on this machine imported torch" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no such file: absent.py"),
        (["-m", "absent.inner"], "no such module: absent.inner"),
        (["--", "absent"], "no such command: absent"),
        (["sh"], "Put -- before a command"),
        (["--fuse"], "name a script"),
        (["--min-elements", "-1", "absent.py"], "non-negative"),
    ],
)
def test_a_missing_job_is_named(run, capfd, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert message in capfd.readouterr().err


def test_a_file_that_is_no_program_is_named(run, tmp_path):
    (tmp_path / "data").write_bytes(b"\0")
    (tmp_path / "data").chmod(0o755)
    status, _, errors = run("--", "./data")
    assert status == 126 and "cannot run ./data" in errors


def test_the_users_sitecustomize_and_interpreter_setting_reach_the_job(run, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    job = "import os, sys; print(sys.modules['sitecustomize'].MARK, os.environ['TRITON_INTERPRET'])"
    assert run("job.py", job=job, sitecustomize="MARK = 'theirs'")[1].startswith("theirs 0\n")


def test_a_python_without_the_package_runs_as_usual(run, monkeypatch, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    status, output, errors = run("--", tmp_path / "other/bin/python", "-c", "import torch", torch="print('a torch')")
    assert (status, errors) == (0, "") and output.startswith("a torch\n")


def test_every_process_is_served_and_summed_and_a_killed_one_costs_its_own_counts(run):
    job = """
import multiprocessing, signal, subprocess
def rank(number, kills=False):
    drop(2)
    print("rank", flush=True)
    if kills:
        os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    if DEVICE == "cpu":  # A forked child must not count these again. CUDA would not survive the fork.
        drop(100)
    late = subprocess.Popen([sys.executable, "-c", "import gems_dropout, job; job.rank(0); job.sys.stdin.read()"],
                            stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    forking = multiprocessing.get_context("fork")
    with forking.Pool(1) as pool:
        pool.map(rank, [0])
    children = [forking.Process(target=rank, args=(0, kills)) for kills in (False, True)]
    children.append(multiprocessing.get_context("forkserver").Process(target=rank, args=(0,)))
    for child in children:
        child.start()
    torch.multiprocessing.spawn(rank)
    print(late.stdout.readline().decode())
    for child in children:
        child.join()
    if DEVICE == "cuda":
        drop(100)
    raise KeyError
"""
    prelude = PRELUDE.replace("is_available", "device_count")
    status, output, errors = run("--min-elements=0", "job.py", job=prelude + job)
    assert status == 1 and "KeyError" in errors and counts(output) == (6, 110, 0)
    assert output.count("rank\n") == 6 and "the counts of 1 process that did not exit normally" in output
    assert output.count("interpreter") == errors.count("interpreter") == (not ON_GPU)


def test_each_option_reaches_a_child(run):
    child = """
import threading, weakref
x = torch.ones(2**15, device=DEVICE, requires_grad=True)
y = torch.nn.functional.dropout(x)
memory = weakref.ref(y.untyped_storage())
y = y.sin()
print("freed" if memory() is None else "held")
y.sum().backward()
threading.Thread(target=drop).start()  # outside recompute_outputs(), which ignores min_elements
print("compiled:", bool(sys.modules["gems_dropout.backend.compiled.inductor_hook"].served))
torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout())(x)
"""
    job = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    options = ["--fuse", "--compiled", "--recompute-outputs", "--min-elements", "65"]
    status, output, _ = run(*options, "job.py", job=job, child=PRELUDE + child)
    assert status == 0 and counts(output) == (1, 1, 1) and output.startswith("freed\ncompiled: True\n")
    assert "1 outputs rebuilt, 0.1 MiB" in output and re.search(
        r"^Sequential +activation, dropout +1 +0$", output, re.M
    )


def test_a_process_that_cannot_reach_the_command_prints_its_own_table(run):
    job = """
import glob, shutil, subprocess, sys
shutil.rmtree(*glob.glob("temporary*/*"))
subprocess.run([sys.executable, "child.py"], check=True)
"""
    assert counts(run("--min-elements=0", "job.py", job=job, child=PRELUDE + "drop(3)")[1]) == (1, 3, 0)


def test_it_says_why_a_job_with_torch_was_not_served(run):
    assert "no call was served: no dropout call reached the backend" in run("job.py", job="import torch")[1]


def test_without_a_gpu_the_job_runs_as_it_would_without_us(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    job = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout())
print(torch.func.grad(lambda x: model(x).sum())(torch.ones(64)).tolist(), type(model) is torch.nn.Sequential)
"""
    status, output, errors = run("--fuse", "--recompute-outputs", "job.py", job=job)
    assert (status, errors) == (0, "") and output.startswith(output_of("job.py"))
    assert "there was nothing to serve, because there is no GPU" in output


def test_each_signal_reaches_the_job_once_and_ends_the_command_as_it_ends_the_job(tmp_path):
    job = """
import signal, time
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
signal.signal(signal.SIGUSR1, lambda *_: print("asked", flush=True))
print("ready", flush=True)
time.sleep(120)
"""
    command = [sys.executable, "-m", "gems_dropout", "run", "--", sys.executable, "-c", job]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": restore}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}, **options) as ours:
        assert ours.stdout.readline() == "ready\n"
        for send, number in [(os.kill, signal.SIGINT), (os.kill, signal.SIGUSR1), (os.killpg, signal.SIGINT)]:
            send(ours.pid, number)
            assert ours.stdout.readline() == ("asked\n" if number == signal.SIGUSR1 else "interrupted\n")
        ours.terminate()
        rest = ours.stdout.read()
    assert ours.returncode == -signal.SIGTERM and "interrupted" not in rest and "no call was served" in rest
    assert not list(tmp_path.glob("gems-dropout-*"))
