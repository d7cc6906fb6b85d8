"""The README's figures are those of the stored benchmark results."""

import json
import re

from helpers import ROOT

RESULTS = json.loads((ROOT / "docs/benchmark/results.json").read_text())
README = (ROOT / "README.md").read_text().replace("**", "")
HEADLINES = {
    "LoRA on a Llama of 8 layers: rank 16, `lora_dropout=0.05`, 8 x 1,024 tokens": "lora 8x1024",
    "BERT-base with eager attention, 32 x 512 tokens": "bert 32x512, eager attention",
    "`nn.TransformerEncoder` of 6 layers, 128 x 256 tokens": "encoder 128x256",
    "ViT-B/16: `proj_drop_rate=0.1`, `drop_path_rate=0.1`, 128 images": "vit 128",
}
BESIDE_COMPILE = {
    "The Llama with LoRA": "lora 8x1024",
    "MPNet, 64 x 384 tokens": "mpnet 64x384",
    "The encoder": "encoder 128x256",
    "The ViT": "vit 128",
}
WITH_SDPA = {
    "BERT-base, 64 x 512 tokens with padding": "bert 64x512",
    "T5-small, 96 x 512 tokens": "t5 96x512, row-major bias",
    "A GPT of 6 layers, 64 x 512 tokens": "gpt, sdpa 64x512",
}
COLUMNS = ("gems_dropout", "+ fuse", "torch.compile", "compiled=True")


def rows_under(header):
    _, _, *rows = re.search(rf"^\| {re.escape(header)} \|.*\n(\|.*\n)+", README, re.MULTILINE)[0].splitlines()
    return [row.strip("| ").split(" | ") for row in rows]


def stored(part, workload, variant):
    (row,) = [each for each in RESULTS[part] if (each["model"], each["variant"]) == (workload, variant)]
    return row


def over_stock(part, workload, variant):
    ours, stock = (stored(part, workload, each) for each in (variant, "stock"))
    return [ours[each] / stock[each] for each in ("step_ms", "peak_bytes")]


def compiled_cell(workload, variant):
    seconds = stored("compiled", workload, variant).get("first_step_seconds")
    return "{:.2f} / {:.2f}".format(*over_stock("compiled", workload, variant)) + (
        f", {seconds:.0f} s" if seconds else ""
    )


def test_each_headline_is_the_stored_gain():
    assert rows_under("Model and settings") == [
        [label, *(f"{1 - ratio:.0%} less" for ratio in over_stock("steps", workload, "+ fuse"))]
        for label, workload in HEADLINES.items()
    ]


def test_the_table_beside_torch_compile_has_the_stored_ratios():
    assert rows_under("Time / peak over stock's, and the first step") == [
        [label, *(compiled_cell(workload, column) for column in COLUMNS)] for label, workload in BESIDE_COMPILE.items()
    ]


def test_the_table_of_sdpa_has_the_stored_ratios():
    columns = ("attention=True", "attention=True, fuse", "cuDNN")
    assert rows_under("Time / peak over stock's, with SDPA") == [
        [label, *("{:.2f} / {:.2f}".format(*over_stock("sdpa_steps", workload, column)) for column in columns)]
        for label, workload in WITH_SDPA.items()
    ]
