"""The README's figures are those of the stored benchmark results."""

import json

import pytest

from helpers import ROOT

RESULTS = json.loads((ROOT / "docs/benchmark/results.json").read_text())
README = " ".join((ROOT / "README.md").read_text().replace("**", "").split())
STEPS = {(row["model"], row["variant"]): row for row in RESULTS["steps"]}
COMPILED_STEPS = {(row["model"], row["variant"]): row for row in RESULTS["compiled"]}
COLUMNS = ("gems_dropout", "+ fuse", "+ recompute_outputs", "stock, dropout off")
WORKLOAD_OF_ROW = {
    "Llama with LoRA, 8 x 1,024": "lora 8x1024",
    "BERT with eager attention, 32 x 512": "bert 32x512, eager attention",
    "`nn.TransformerEncoder`, 128 x 256": "encoder 128x256",
    "A small GPT with SDPA, 64 x 512": "gpt, sdpa 64x512",
    "ViT-B/16, 128 images": "vit 128",
    "DeiT III-B, stochastic depth up to 0.2": "deit3 128",
    "DeiT III-L, up to 0.4, with `skip_dropped=True`": "deit3-large 128, skipping",
    "BERT with SDPA, 32 x 512": "bert 32x512",
    "T5-small, 32 x 512": "t5 32x512",
}


def over_stock(workload, variant):
    ours, stock = STEPS[workload, variant], STEPS[workload, "stock"]
    return ours["step_ms"] / stock["step_ms"], ours["peak_bytes"] / stock["peak_bytes"]


def test_the_table_has_the_stored_ratios_and_no_other_row():
    rows = [
        " | ".join([label, *("{:.2f} / {:.2f}".format(*over_stock(workload, column)) for column in COLUMNS)])
        for label, workload in WORKLOAD_OF_ROW.items()
    ]
    assert "|---|---|---|---|---| | " + " | | ".join(rows) + " | Compile" in README


@pytest.mark.parametrize(
    ("workload", "claim"),
    [
        ("lora 8x1024", "`lora_dropout=0.05`) takes {:.0%} less time and {:.0%} less memory"),
        ("bert 32x512, eager attention", "(32 x 512 tokens) takes {:.0%} less time and {:.0%} less memory"),
        ("deit3 128", "up to 0.2 takes {:.0%} less time"),
    ],
)
def test_each_headline_is_the_stored_gain(workload, claim):
    time, peak = over_stock(workload, "+ fuse")
    assert claim.format(1 - time, 1 - peak) in README


def test_the_advice_on_compiling_has_the_stored_ratios():
    compiled, fused = (over_stock("hand-written encoder 32x512", each)[0] for each in ("torch.compile", "+ fuse"))
    assert f"step to {compiled:.2f} where `fuse` takes it to {fused:.2f}" in README


@pytest.mark.parametrize(("measure", "name"), [("step_ms", "time"), ("peak_bytes", "memory")])
def test_the_range_of_compiled_steps_is_the_stored_one(measure, name):
    ratios = [
        COMPILED_STEPS[model, "compiled=True"][measure] / COMPILED_STEPS[model, "torch.compile"][measure]
        for model, _ in COMPILED_STEPS
    ]
    assert f"{min(ratios):.2f} to {max(ratios):.2f} of the {name}" in README
