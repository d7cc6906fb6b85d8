import pytest

import coverage_gate
from gems_dropout.stock.table import OPS
from helpers import ROOT, output_of

KERNEL = "def kernel(flag):\n    value = 0\n    if flag:\n        value = 1\n    return value\n"
MEASURE = """
import coverage
measured = coverage.Coverage("data", branch=True, include=["op.py"], config_file=False)
measured.start()
import op
for name, flags in [("thorough", [0, 1]), ("lazy", [1])]:
    measured.switch_context(f"tests/ops/test_{name}.py::test|run")
    list(map(op.kernel, flags))
measured.stop()
measured.save()
"""


@pytest.mark.parametrize(("marker", "passes"), [("thorough", True), ("lazy", False), ("untested", False)])
def test_the_gate_counts_only_an_ops_own_tests_and_their_branches(tmp_path, marker, passes):
    (tmp_path / "op.py").write_text(KERNEL)
    output_of("-c", MEASURE, cwd=tmp_path, env={"COVERAGE_CORE": "ctrace"})
    assert coverage_gate.passes(str(tmp_path / "data"), {f"ops/test_{marker}.py": [tmp_path / "op.py"]}) == passes


def test_every_op_has_a_test_file_with_its_marker():
    files = [f"test_legacy{name}.py" if name.startswith("_") else f"test_{name}.py" for name in OPS]
    files += [f"fused/test_{each.parent.name}.py" for each in coverage_gate.SOURCE.glob("ops/fused/*/__init__.py")]
    for file in map((ROOT / "tests/ops").joinpath, files):
        assert f"pytestmark = pytest.mark.{file.stem.removeprefix('test_')}\n" in file.read_text()


def test_every_file_of_the_gated_folders_has_a_gate():
    gated = {file for files in coverage_gate.gated_files().values() for file in files}
    folders = [coverage_gate.SOURCE / name for name in ("ops", "rng", "tiling", "fusion")]
    assert {file for each in folders for file in each.rglob("*.py")} - gated == {folders[0] / "__init__.py"}
