"""Without a GPU and without the interpreter, and without Triton too."""

import importlib.metadata
import json

import pytest
import torch
from packaging.requirements import Requirement

from gems_dropout import functional
from helpers import ROOT, output_of

NO_GPU = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}
AS_ON_WINDOWS = "import os, sys; sys.modules['triton'] = None; import torch, filelock; del os.register_at_fork"
PROGRAM = """
import json, re, sys, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec("\\n".join(re.findall(r"^```python\\n(.*?)^```", open(sys.argv[1]).read(), re.MULTILINE | re.DOTALL)))
    with gems_dropout.use_gems(compiled=True):
        torch.manual_seed(0)
        inside = torch.nn.functional.dropout(torch.ones(99))
torch.manual_seed(0)
gems_dropout.disable()
assert torch.equal(inside, torch.nn.functional.dropout(torch.ones(99))) and not torch.cuda.is_initialized()
assert gems_dropout.device == "cpu" and not any(op.triton_calls for op in gems_dropout.stats().values())
ones, weight = torch.ones(5, 40, requires_grad=True), torch.ones(40)
results = [
    functional.dropout(ones, key=3),
    functional.dropout_add_norm(ones, None, weight, norm="rms", key=3),
    functional.dropout_linear(ones, torch.eye(40), key=3),
    functional.softmax_dropout_matmul(ones, torch.eye(40), key=3),
]
sum(results).sum().backward()
print(json.dumps({
    "warnings": [str(each.message) for each in caught if "gems_dropout" in str(each.message)],
    "masks": [(each != 0).tolist() for each in results],
    "reasons": [site.reason for site in gems_dropout.fusion_report(model)],
}))
"""


def outcome(prelude="", ending=""):
    lines = output_of("-c", prelude + PROGRAM + ending, ROOT / "README.md", env=NO_GPU).splitlines()
    found = json.loads(next(line for line in lines if line.startswith('{"warnings')))
    assert found["masks"] == [functional.keep_mask((5, 40), 0.5, 3).tolist()] * 4
    return found["warnings"], " ".join(found["reasons"]), lines


def test_without_a_gpu_the_readme_runs_and_one_warning_says_why_nothing_is_served():
    (warning,), reasons, _ = outcome()
    assert "enable() does nothing, because there is no GPU" in warning and "none of its tensors is on a cuda" in reasons


def test_without_triton_the_readme_runs_and_enable_fuse_and_check_say_so():
    ending = "from gems_dropout import cli; assert cli.main(['check']) == 0 and not gems_dropout.runtime.is_native()"
    (of_enable, of_fuse), reasons, lines = outcome(AS_ON_WINDOWS, ending)
    assert "enable() does nothing, because Triton cannot be imported" in of_enable
    assert "fuse() does nothing, because Triton" in of_fuse and "Triton cannot be imported" in reasons
    assert lines[-1].startswith("Replayer: none, because Triton") and torch.__version__ in "".join(lines)


def test_only_an_extra_on_linux_asks_for_triton():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "triton" not in [Requirement(each).name for each in project["dependencies"]]
    (triton,) = map(Requirement, project["optional-dependencies"]["interpreter"])
    systems = [each for each in ("linux", "darwin", "win32") if triton.marker.evaluate({"sys_platform": each})]
    assert systems == ["linux"] and importlib.metadata.version("triton") in triton.specifier
