"""Fails unless each op's own test file covers 95% of the lines and branches of each of that op's files."""

import json
import sys
import tempfile
from pathlib import Path

import coverage

LEAST_PERCENT = 95
OPS_DIRECTORY = Path(__file__).resolve().parents[1] / "src/gems_dropout/ops"

# By marker: the op's planner, and the files that hold its kernels.
FILES = {
    "dropout": ["aten_dropout", "redrawn", "kernels/scale"],
    "dropout_": ["dropout_", "kernels/scale"],
    "feature_dropout": ["feature_dropout", "noise", "kernels/scale"],
    "feature_dropout_": ["feature_dropout", "noise", "kernels/scale"],
    "alpha_dropout": ["alpha_dropout", "noise", "kernels/alpha"],
    "alpha_dropout_": ["alpha_dropout", "noise", "kernels/alpha"],
    "feature_alpha_dropout": ["feature_alpha_dropout", "noise", "kernels/alpha"],
    "feature_alpha_dropout_": ["feature_alpha_dropout", "noise", "kernels/alpha"],
    "native_dropout": ["native_dropout", "kernels/native_dropout"],
    "native_dropout_backward": ["native_dropout_backward", "masked", "kernels/masked"],
    "legacy_fused_dropout": ["legacy_dropout", "kernels/native_dropout"],
    "legacy_masked_scale": ["legacy_masked_scale", "masked", "kernels/masked"],
    "fused_dropout": ["fused_dropout", "kernels/fused_dropout", "kernels/activations"],
    "dropout_add_norm": ["dropout_add_norm", "kernels/dropout_add_norm", "kernels/column_sums"],
    "dropout_linear": ["dropout_linear", "kernels/dropout_linear"],
}


def percent_covered(data_file: str, marker: str, file: Path) -> float:
    """0 if the marker's tests ran nothing. Lines that run on import have the empty context, and count for all."""
    measured = coverage.Coverage(data_file, config_file=False)
    measured.load()
    own = f"/test_{marker}.py::"
    if not any(own in context for context in measured.get_data().measured_contexts()):
        return 0.0
    with tempfile.NamedTemporaryFile("r") as report:
        measured.json_report([str(file)], outfile=report.name, contexts=["^$", own])
        return json.load(report)["totals"]["percent_covered"]


def passes(data_file: str, files: dict[str, list[Path]]) -> bool:
    lowest = 100.0
    for marker, paths in files.items():
        percents = {f"{path.parent.name}/{path.name}": percent_covered(data_file, marker, path) for path in paths}
        lowest = min(lowest, *percents.values())
        print(f"{marker:<26}" + ", ".join(f"{name} {percent:.1f}%" for name, percent in percents.items()))
    return lowest >= LEAST_PERCENT


if __name__ == "__main__":
    paths = {marker: [OPS_DIRECTORY / f"{name}.py" for name in names] for marker, names in FILES.items()}
    sys.exit(None if passes(".coverage", paths) else f"An op's own tests cover less than {LEAST_PERCENT}% of a file.")
