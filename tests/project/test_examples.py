import argparse
import re

import pytest
import torch

import fused_transformer
import gems_dropout
import train_transformer as example
from fusing import vision_library
from gems_dropout.stock import probes
from helpers import ON_GPU, ROOT, all_printed_by, output_of

SMALL = argparse.Namespace(text=None, p=0.1, steps=6, batch=4, length=16, width=32, heads=2, layers=1)


def test_the_example_learns_a_text_file_through_the_backend(tmp_path):
    (tmp_path / "text").write_text("café au lait " * 50)
    script = [ROOT / "examples/train_transformer.py", "--text", tmp_path / "text", "--steps=5", "--layers=1"]
    output = all_printed_by("-m", "gems_dropout", "run", *script)
    losses = [float(loss) for loss in re.findall(r"loss at step \d+ +(\S+)", output)]
    assert losses[-1] < losses[0] and re.search(r"^dropout +20 +0 ", output, re.MULTILINE)


@pytest.mark.gpu
@pytest.mark.native
def test_the_losses_equal_stocks_to_the_last_bit():
    output = output_of(ROOT / "examples/compare_with_stock.py", "--steps=10", "--layers=2")
    assert "160 of 160 training calls ran in Triton" in output and "All 10 losses equal" in output


def test_fused_and_unfused_training_follow_one_curve(launches):
    def losses(block, seed):
        model = gems_dropout.nn.convert(example.build(SMALL, block).float())
        torch.cuda.manual_seed(seed) if ON_GPU else torch.manual_seed(seed)
        return example.train(model, SMALL).losses

    unfused = losses(example.Block, 1)
    assert losses(fused_transformer.FusedBlock, 1) == pytest.approx(unfused, abs=1e-5)
    assert losses(example.Block, 2) != pytest.approx(unfused, abs=1e-3)
    assert {"fused_dropout_backward_kernel", "dropout_add_norm_backward_kernel"} <= set(launches)


@pytest.mark.gpu
def test_the_recording_script_reproduces_both_recordings():
    golden = ROOT / "tests/golden/stock_cuda.jsonl"
    header, *cases = golden.read_text().splitlines()
    if torch.__version__ not in header or torch.cuda.get_device_name() not in header:
        pytest.skip("recorded with another PyTorch or GPU")
    assert output_of(ROOT / "scripts/record_stock.py", "--like", golden).splitlines() == [header, *cases]
    assert output_of(ROOT / "scripts/record_stock.py") == probes.RECORDED.read_text()


def test_the_lora_example_trains_through_trainer_with_and_without_fuse():
    sizes = ["--from-config=32", "--layers=1", "--steps=4", "--batch=2", "--length=16"]
    output = output_of(ROOT / "examples/finetune_lora.py", *sizes)
    assert "7 modules are fused, and 28 of their 28 calls ran fused." in output
    curves = [list(map(float, pair)) for pair in re.findall(r"loss at step \d+ +(\S+) +(\S+)", output)]
    assert len(curves) == 4 and all(fused == pytest.approx(stock, rel=0.01) for stock, fused in curves)


def test_skipping_trains_along_stocks_curve(tmp_path, capsys, launches):
    vision_library("timm")
    import skip_dropped

    stock, skipping = skip_dropped.main(["--tiny", "--steps", "8", "--plot", str(tmp_path / "plot.png")]).values()
    assert skipping.losses == pytest.approx(stock.losses, abs=0.02 if ON_GPU else 1e-4)
    assert "drop_path_add_kernel" in launches and "computes its dropped" not in capsys.readouterr().out
    assert (tmp_path / "plot.png").stat().st_size
