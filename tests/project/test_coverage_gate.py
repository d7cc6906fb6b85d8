import pytest

import coverage_gate
from gems_dropout.backend.table import OPS
from helpers import ROOT, output_of

pytestmark = pytest.mark.once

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
    assert coverage_gate.passes(str(tmp_path / "data"), {marker: [tmp_path / "op.py"]}) == passes


def test_every_op_has_a_gate_a_file_and_a_marker():
    markers = {f"legacy{name}" if name.startswith("_") else name for name in OPS} | {
        "fused_dropout",
        "dropout_add_norm",
        "dropout_linear",
    }
    assert coverage_gate.FILES.keys() == markers
    for marker in markers:
        assert f"pytestmark = pytest.mark.{marker}\n" in (ROOT / f"tests/ops/test_{marker}.py").read_text()
