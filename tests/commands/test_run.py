"""`gems-dropout run`. Where it can, a test calls `cli.main` and runs a job without torch, which starts quickly."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import venv

import pytest

import gems_dropout
from gems_dropout import cli
from gems_dropout.commands import run as running
from helpers import ON_GPU, ROOT, output_of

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


def counts(errors):
    """The processes, and dropout's calls in Triton and in stock."""
    assert errors.count("why stock") == 1
    found = re.search(r"calls of (\d+) process.*^dropout +(\d+) +(\d+) ", errors, re.MULTILINE | re.DOTALL)
    return tuple(map(int, found.groups()))


FORMS = [["job.py"], ["-m", "job"], ["--", sys.executable, "job.py"], ["--", "job.py"], ["--min", "0", "job.py"]]


@pytest.mark.parametrize("form", FORMS, ids=["script", "module", "command", "script after --", "abbreviated option"])
def test_arguments_and_status_pass_through_and_torch_stays_unimported(run, form):
    job = "import json, sys, neighbour; print(json.dumps([__name__, sys.argv[1:], sorted(sys.modules)])); sys.exit(7)"
    arguments = ["--", "--help", "--fuse", "-m", "a b", "$HOME; `id`", "", "*", "é"]
    status, output, errors = run(*form, *arguments, job=job, neighbour="")
    name, received, modules = json.loads(output)
    assert (status, name, received) == (7, "__main__", arguments)
    assert not {"torch", "triton", "gems_dropout"} & set(modules)
    assert "no dropout ran in Triton: no process on this machine imported torch" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "no such file: absent.py"),
        (["-m", "absent.inner"], "no such module: absent.inner"),
        (["--", "absent"], "no such command: absent"),
        (["sh"], "Put -- before a command"),
        (["--fuse"], "name a script"),
        (["--exclude", "head", "--", "sh"], "--exclude needs --fuse"),
        (["--skip-dropped", "--", "sh"], "--skip-dropped needs --fuse"),
        (["--inductor", "--", "sh"], "--inductor needs --fuse"),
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
    assert (status, output) == (0, "a torch\n") and "no dropout ran in Triton" in errors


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
    assert status == 1 and "KeyError" in errors and counts(errors) == (6, 110, 0)
    assert output.count("rank\n") == 6 and "the counts of 1 process that did not exit normally" in errors
    assert errors.count("interpreter") == 2 * (not ON_GPU) and "gems-dropout" not in output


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
print("compiled:", bool(sys.modules["gems_dropout.fusion.compiling.hook"].served))
torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout())(x)
"""
    job = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    options = ["--fuse", "--compiled", "--recompute-outputs", "--min-elements", "65"]
    status, output, errors = run(*options, "job.py", job=job, child=PRELUDE + child)
    assert status == 0 and counts(errors) == (1, 1, 1) and output == "freed\ncompiled: True\n"
    assert "1 outputs rebuilt, 0.1 MiB" in errors
    assert re.search(r"^Sequential +1 +1 +0 +0 +activation, dropout$", errors, re.M)
    assert "1 of 1 dropout site fused" in errors and "holds at least 0.2 MiB less" in errors


def test_sdpa_is_fused_and_otherwise_served_only_with_attention(run):
    job = """
class Attending(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)
Attending()(torch.ones(2, 8, 16, device=DEVICE))
"""
    for options, words in (
        ([], "1 fused, 0 ran"),
        (["--exclude=Attending", "--attention"], "0 fused, 1 ran"),
        (["--exclude=Attending"], "Take it out of --exclude"),
    ):
        status, _, errors = run("--fuse", "--min-elements=0", *options, "job.py", job=PRELUDE + job)
        assert status == 0 and words in errors
        assert bool(re.search(r"^scaled_dot_product_attention +1 ", errors, re.M)) == ("--attention" in options)


def test_a_process_that_cannot_reach_the_command_prints_its_own_table(run):
    job = """
import glob, shutil, subprocess, sys
shutil.rmtree(*glob.glob("temporary*/*"))
subprocess.run([sys.executable, "child.py"], check=True)
"""
    assert counts(run("--min-elements=0", "job.py", job=job, child=PRELUDE + "drop(3)")[2]) == (1, 3, 0)


def test_it_says_why_a_job_with_torch_was_not_served(run):
    assert "no dropout ran in Triton: no dropout call reached the backend" in run("job.py", job="import torch")[2]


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
    assert (status, output) == (0, output_of("job.py"))
    assert "no dropout ran in Triton: there is no GPU" in errors


def test_each_signal_reaches_the_job_once_and_ends_the_command_as_it_ends_the_job(tmp_path):
    job = """
import signal, time
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
signal.signal(signal.SIGUSR1, lambda *_: print("asked", flush=True))
signal.signal(signal.SIGQUIT, lambda *_: print("asked", flush=True))
print("ready", flush=True)
time.sleep(120)
"""
    command = [sys.executable, "-m", "gems_dropout", "run", "--", sys.executable, "-c", job]
    restore = lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGQUIT)]  # noqa: E731
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
        "preexec_fn": restore,
    }
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"TMPDIR": str(tmp_path)}, **options) as ours:
        assert ours.stdout.readline() == "ready\n"
        alone = [(os.kill, number) for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGQUIT)]
        for send, number in [*alone, (os.killpg, signal.SIGINT)]:
            send(ours.pid, number)
            assert ours.stdout.readline() == ("interrupted\n" if number == signal.SIGINT else "asked\n")
        ours.terminate()
        rest = ours.stdout.read()
    assert ours.returncode == -signal.SIGTERM and "interrupted" not in rest and "no dropout ran in Triton" in rest
    assert not list(tmp_path.glob("gems-dropout-*"))


def test_the_version_is_printed(capfd):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capfd.readouterr().out == f"gems-dropout {gems_dropout.__version__}\n"


def test_an_install_path_that_pythonpath_cannot_hold_is_named(run, monkeypatch, tmp_path):
    monkeypatch.setattr(running, "STARTUP", tmp_path / "a:b/gems_dropout/commands/startup")
    status, output, errors = run("job.py", job="print('ran')")
    assert status and not output and str(tmp_path / "a:b") in errors


def test_a_killed_command_takes_the_job_and_its_children_along_and_a_closed_pipe_changes_no_status():
    ours = [sys.executable, "-m", "gems_dropout", "run", "--"]
    with subprocess.Popen([*ours, "sh", "-c", "exit 3"], stderr=subprocess.PIPE) as unheard:
        unheard.stderr.close()
        job = "sleep 100 & sleep 0.5; echo $$ $!; wait"
        with subprocess.Popen([*ours, "sh", "-c", job], stdout=subprocess.PIPE) as killed:
            processes = killed.stdout.readline().split()
            killed.kill()
            started = time.monotonic()
            assert killed.stdout.read() == b""  # It ends with the last process that holds it.
    assert len(processes) == 2 and time.monotonic() - started < 50 and unheard.returncode == 3


FUSING = """
import glob, pickle, torch.nn as nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 256), nn.Linear(256, 8))
    def forward(self, x):
        return self.mlp(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(*[Block() for _ in range(32)]), nn.Sequential(nn.Tanh(), nn.Dropout())
    def forward(self, x):
        return self.head(self.layers(x))
if __name__ == "__main__":
    model = Net().to(DEVICE)
    loader = torch.utils.data.DataLoader(torch.ones(2, 8), 2, num_workers=2)
    for epoch in range(2):
        for x in loader:
            model(x.to(DEVICE))
        print(len(glob.glob("temporary*/*/*.*")))
    model.eval()(x.to(DEVICE))
    print(b"gems_dropout" in pickle.dumps(model), sys.modules["gems_dropout.commands.job"].join()._fusion._settings)
"""


NOT_SUMMARY = "slow interpreter|comparing with stock takes|preparing for this step"


def test_a_deep_model_gets_a_short_summary_and_leaves_neither_files_nor_marks(run):
    options = ["--fuse", "--exclude", "Net.layers.0", "--exclude=mlp", "--even-at-zero", "--skip-dropped", "--compare"]
    status, output, errors = run("--min-elements=0", *options, "job.py", job=PRELUDE + FUSING)
    assert status == 0 and output == "1\n1\nFalse Settings(even_at_zero=True, skip_dropped=True, inductor=False)\n"
    lines = [" ".join(line.split()) for line in errors.splitlines() if line and not re.search(NOT_SUMMARY, line)]
    assert lines[0] == "gems-dropout: 31 of 33 dropout sites fused" and max(map(len, errors.splitlines())) <= 120
    assert (
        lines[1].endswith(": 62 fused, 4 ran in Triton, 0 fell back to stock")
        and "31 calls of fused modules in eval" in errors
    )
    assert "Net.layers.*.mlp 31 62 0 31 activation, dropout" in lines and len(lines) < 16
    assert "'mlp', which matches no module's name. Did you mean '*.mlp'?" in errors and "Net.layers.0'" not in errors
    assert "no optimizer of torch.optim took a step" in lines[-1]


TRAINING = """
import gems_dropout
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Dropout()).to(DEVICE)
optimizer, ways = torch.optim.SGD(model.parameters(), lr=0.1), []
for step in range(100):
    output = model(torch.ones(2, 8, device=DEVICE))
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    ways.append(("Gems" in output.grad_fn.name(), bool(gems_dropout.all_registered_keys()), has_hooks))
    output.sum().backward()
    optimizer.step()
print(len(set(ways)), ways[:91].count((False, False, False)), set(ways[91:]))
"""


def test_compare_switches_all_that_was_chosen_prints_once_and_goes_on_with_the_quicker(run):
    status, output, errors = run("--fuse", "--recompute-outputs", "--compare", "job.py", job=PRELUDE + TRAINING)
    stays_on = "goes on with stock" not in " ".join(errors.split())
    assert (status, output) == (0, f"2 45 { {(stays_on,) * 3} }\n") and (ON_GPU or not stays_on)
    assert errors.startswith("gems-dropout: comparing with stock takes 91 steps")
    assert re.search(r"^stock +[\d.]+ .*\ngems-dropout --fuse --recompute-outputs +[\d.]+ .*\nnoise: ", errors, re.M)
    assert errors.count("noise: ") == 1 and "nothing was compared" not in errors


@pytest.mark.native
def test_inductor_compiles_an_unchanged_job_and_a_short_one_is_compared_too(run):
    job = PRELUDE + TRAINING.replace("range(100)", "range(20)") + "print(first.grad_fn.name())"
    job = job.replace("    has_hooks =", "    first = first if step else output\n    has_hooks =")
    status, output, errors = run("--fuse", "--inductor", "--compare", "job.py", job=job)
    assert status == 0 and output.endswith("CompiledFunctionBackward\n")
    assert re.search(r"^gems-dropout --fuse --inductor +[\d.]+ ", errors, re.M) and re.search(
        r" inductor$", errors, re.M
    )
    assert "the job took 20 optimizer steps of the 91" in errors and errors.count("compiling a block") == 1


def test_memory_is_given_for_one_step(run):
    job = """
for _ in range(3):
    torch.dropout(torch.ones(2**20, device=DEVICE, requires_grad=True), 0.5, True).sum().backward()
"""
    assert "in a step, a process holds at least 1.0 MiB less" in run("--min-elements=0", "job.py", job=PRELUDE + job)[2]


def test_lora_at_pefts_default_leads_to_its_flag(run):
    job = """
import peft
base = torch.nn.Sequential(torch.nn.Linear(8, 8)).to(DEVICE)
peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))(torch.ones(8, device=DEVICE))
"""
    last = run("--fuse", "job.py", job=PRELUDE + job)[2].splitlines()[-1]
    assert last.endswith("none had anything to drop. --even-at-zero fuses LoRA layers anyway.")


OWN_KERNEL = """
library = torch.library.Library("aten", "IMPL")
keeping_all = lambda x, p, train: (x + 6, torch.ones_like(x, dtype=torch.bool))
library.impl("native_dropout", keeping_all, DEVICE.upper(), allow_override=False)
x = torch.ones(64, device=DEVICE)
model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout())
print(torch.native_dropout(x, 0.5, True)[0].unique().item(), DEVICE == "cpu" or model(x).unique().item() == 7)
torch.alpha_dropout(model(x), 0.5, True)
"""


def test_the_jobs_own_kernel_wins_and_the_summary_says_so(run):
    status, output, errors = run("--fuse", "--min-elements=0", "job.py", job=PRELUDE + OWN_KERNEL)
    assert (status, output) == (0, "7.0 True\n") and ": 0 fused, 1 ran" in errors
    assert "kernels of its own, which took over dropout, native_dropout." in errors


SHOWN_LATE = """
import os, torch, gems_dropout
{switch_on}
assert gems_dropout.runtime.targets.target.lack()
os.environ["CUDA_VISIBLE_DEVICES"] = "0"
if {ON_GPU}:
    torch.dropout(torch.ones(64, device="cuda"), 0.5, True)
else:  # as if CUDA started
    [call() for call, _ in torch.cuda._queued_calls if call.__module__.startswith("gems_dropout")]
is_loaded = gems_dropout.runtime.replayers.native.loading.is_settled()
print(is_loaded, len(gems_dropout.all_registered_keys()), gems_dropout.stats()["dropout"].triton_calls)
"""


@pytest.mark.native
@pytest.mark.parametrize("switch_on", ["", "gems_dropout.enable()"], ids=["by the command", "by the script"])
def test_a_process_that_is_shown_its_gpu_after_its_imports_is_served(run, monkeypatch, switch_on):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    job = SHOWN_LATE.format(switch_on=switch_on, ON_GPU=ON_GPU)
    output = output_of("-c", job) if switch_on else run("job.py", job=job)[1]
    assert output == f"True 12 {int(ON_GPU)}\n"
