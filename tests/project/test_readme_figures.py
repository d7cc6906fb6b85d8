"""The README's figures are those of the stored benchmark results."""

import json
import re

from benchmark import report
from helpers import ROOT

RESULTS = json.loads((ROOT / "docs/benchmark/results.json").read_text())
README = (ROOT / "README.md").read_text()
WORKLOADS = {
    "BERT-base, 64 x 512 tokens with padding": "bert 64x512",
    "T5-small, 96 x 512 tokens; bias laid out as in transformers 5.27": "t5 96x512, row-major bias",
    "MPNet-base, 64 x 384 tokens with padding": "mpnet 64x384",
    "`nn.TransformerEncoder`, 6 layers, 128 x 256 tokens": "encoder 128x256",
    "Llama, 8 layers, 8 x 1,024 tokens; LoRA of rank 16, `lora_dropout=0.05`": "lora 8x1024",
    "DeiT III-L, 128 images; drop path 0.4, `skip_dropped=True`": "deit3-large 128, 0.4 throughout, skipping",
}


def cells_of(workload):
    """Of our ways, the quickest is in bold."""
    rows = report.by_workload(RESULTS["compiled"])[workload]

    def quickest(*variants):
        return min(variants, key=lambda each: rows[each]["step_ms"])

    def cell(variant):
        ratios = [f"{rows[variant][each] / rows['stock'][each]:.2f}" for each in ("step_ms", "peak_bytes")]
        return "{1}{0}{1}".format(" / ".join(ratios), "**" * (variant == quickest(*ours)))

    ours = ("+ fuse", "fuse, torch.compile", "inductor=True")
    timed = map(cell, (quickest("torch.compile", "torch.compile by blocks"), *ours))
    return [", ".join(rows["stock"]["sdpa"]) or "none", *timed, cell("cuDNN") if "cuDNN" in rows else "the same"]


def test_the_first_table_has_the_stored_ratios():
    _, _, *rows = re.search(r"^\| Model and settings \|.*\n(\|.*\n)+", README, re.MULTILINE)[0].splitlines()
    assert rows == [f"| {' | '.join([label, *cells_of(workload)])} |" for label, workload in WORKLOADS.items()]
