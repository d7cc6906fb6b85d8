"""Fails unless the tests that answer for a file cover 95% of its lines and branches."""

import json
import re
import sys
import tempfile
from pathlib import Path

import coverage

LEAST_PERCENT = 95
SOURCE = Path(__file__).resolve().parents[1] / "src/gems_dropout"

_NOISE_OPS = ("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_FUSED_OPS = [each.parent.name for each in sorted(SOURCE.glob("ops/fused/*/__init__.py"))]
# A pattern for the tests' paths, and those for the files that they answer for.
GATES = {
    r"ops/test_(dropout_?|native_dropout|legacy_fused_dropout)\.py": ["ops/dropout.py"],
    r"ops/test_(native_dropout_backward|legacy_masked_scale)\.py": ["ops/native_dropout_backward.py"],
    **{rf"ops/test_{op}{end}\.py": [f"ops/{op}.py", "ops/common/noise.py"] for op in _NOISE_OPS for end in ("", "_")},
    **{rf"ops/fused/test_{op}(_speed)?\.py": [f"ops/fused/{op}/*.py"] for op in _FUSED_OPS},
    r"ops/test_(scaled_dot_product_attention|sdpa_speed)\.py": ["ops/sdpa/*.py"],
    r"ops/fused/test_(dropout_attention|softmax_dropout_matmul)\.py": ["ops/attention/*.py"],
    "fusion/": ["fusion/**/*.py", *[f"compiled/{name}.py" for name in ("fused_ops", "rates", "saving")]],
    "(ops|rng|tiling|fusion)/": ["rng/*.py", "tiling/*.py", "ops/common/*.py", "ops/fused/*.py"],
}


def percents_covered(data_file: str, tests: str, files: list[Path]) -> dict[str, float]:
    """0 if those tests ran nothing. Lines that run on import have the empty context, and count for all."""
    measured = coverage.Coverage(data_file, config_file=False)
    measured.load()
    own = f"^tests/{tests}"
    if not any(re.search(own, context) for context in measured.get_data().measured_contexts()):
        return dict.fromkeys(map(str, files), 0.0)
    with tempfile.NamedTemporaryFile("r") as report:
        measured.json_report(list(map(str, files)), outfile=report.name, contexts=["^$", own])
        return {name: found["summary"]["percent_covered"] for name, found in json.load(report)["files"].items()}


def passes(data_file: str, gates: dict[str, list[Path]]) -> bool:
    lowest = 100.0
    for tests, files in gates.items():
        percents = percents_covered(data_file, tests, files)
        lowest = min(lowest, *percents.values())
        short = [f"{name} {percent:.1f}%" for name, percent in percents.items() if percent < LEAST_PERCENT]
        print(f"{tests}: at least {min(percents.values()):.1f}% of {len(files)} files", *short, sep="\n  ")
    return lowest >= LEAST_PERCENT


def gated_files() -> dict[str, list[Path]]:
    return {tests: [file for each in patterns for file in SOURCE.glob(each)] for tests, patterns in GATES.items()}


if __name__ == "__main__":
    sys.exit(None if passes(".coverage", gated_files()) else f"A file's tests cover less than {LEAST_PERCENT}% of it.")
