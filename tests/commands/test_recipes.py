"""Each recipe trains, and every rank is served."""

import re
import runpy
import shutil

import pytest

from helpers import LOOPBACK, ON_GPU, ROOT, all_printed_by, output_of, served

RECIPES = ROOT / "examples/recipes"
ON_CPU = LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
RANKS = [pytest.param(2, ON_CPU, id="two ranks"), pytest.param(1, LOOPBACK, id="GPU", marks=pytest.mark.gpu)]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def served_ranks(output):
    return sorted(int(rank) for rank in re.findall(r"rank (\d): Triton ran [1-9]", output))


def without_our_line(name, directory):
    shutil.copy(RECIPES / "toy.py", directory)
    (directory / name).write_text((RECIPES / name).read_text().replace("gems_dropout.enable()", "pass"))
    return directory / name


def test_the_page_quotes_the_programs():
    page = (ROOT / "docs/recipes.md").read_text()
    excerpts = re.findall(r"\]\(\.\./(examples/\S+\.py)\).*?```diff\n(.*?)```", page, re.DOTALL)
    assert len(excerpts) == 5
    for path, excerpt in excerpts:
        lines = (line.strip() for line in (ROOT / path).read_text().splitlines())
        assert all(line[1:].strip() in lines for line in excerpt.splitlines()), path


def test_resuming_from_a_trainers_checkpoint_gives_the_unbroken_runs_losses(tmp_path):
    from with_trainer import train

    unbroken = train(str(tmp_path / "first"))
    calls = served()
    resumed = train(str(tmp_path / "second"), str(tmp_path / "first/checkpoint-2"))
    assert len(unbroken) == 4 and resumed == unbroken
    assert calls > 0 and served() == calls + calls // 2


def test_accelerate(capsys):
    runpy.run_path(str(RECIPES / "with_accelerate.py"))
    assert served_ranks(capsys.readouterr().out) == [0]


@pytest.mark.parametrize(("ranks", "environment"), RANKS)
def test_torchrun_with_ddp_and_fsdp2(ranks, environment):
    output = output_of(*TORCHRUN, f"--nproc-per-node={ranks}", RECIPES / "with_torchrun.py", env=environment)
    assert served_ranks(output) == list(range(ranks))


@pytest.mark.parametrize(("ranks", "environment"), RANKS)
def test_lightning(ranks, environment, tmp_path):
    output = output_of(RECIPES / "with_lightning.py", ranks, env=environment, cwd=tmp_path)
    assert served_ranks(output) == list(range(ranks))


def test_run_serves_both_ranks_of_an_unchanged_lightning_script(tmp_path):
    script, environment = without_our_line("with_lightning.py", tmp_path), ON_CPU
    output = all_printed_by("-m", "gems_dropout", "run", script, 2, env=environment, cwd=tmp_path)
    total = sum(map(int, re.findall(r"Triton ran (\d+)", output)))
    assert served_ranks(output) == [0, 1] and "calls of 2 processes" in output
    assert re.search(rf"^dropout +{total} +0 ", output, re.MULTILINE)


def test_run_serves_and_fuses_through_accelerate_launch(tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--num_processes=1", *["--cpu"] * (not ON_GPU)]
    script = without_our_line("with_accelerate.py", tmp_path)
    output = all_printed_by("-m", "gems_dropout", "run", "--fuse", *launch, script)
    assert "calls of 1 process" in output and re.search(r"^Sequential\.\* +2 +6 +0 +0 ", output, re.MULTILINE)
