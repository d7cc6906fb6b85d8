import re

import pytest
import torch

from gems_dropout.backend.table import OPS
from helpers import IS_NATIVE, output_of, run_python

AS_INSTALLED = {"TRITON_INTERPRET": None}
SCRIPT = """
import sys, weakref, torch, neighbour
x = torch.ones(2**18, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
y = torch.nn.functional.dropout(x)
memory = weakref.ref(y.untyped_storage())
y = y.sin()
print(__name__, sys.argv[1:], "freed" if memory() is None else "held")
"""


def run_script(directory, ending, *flags):
    (directory / "neighbour.py").touch()
    (directory / "script.py").write_text(SCRIPT + ending)
    command = ["run", "--min-elements=0", *flags, directory / "script.py", "--help", "a b"]
    return run_python("-m", "gems_dropout", *command, env=AS_INSTALLED)


@pytest.mark.once
@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("raise KeyError", 1)])
def test_run_passes_on_arguments_and_status_and_prints_the_table(tmp_path, ending, status):
    result = run_script(tmp_path, ending)
    assert result.returncode == status and ("KeyError" in result.stderr) == (status == 1)
    assert "__main__ ['--help', 'a b'] held" in result.stdout
    assert re.search(r"^dropout +1 +0 +0\.2$", result.stdout, re.MULTILINE)
    assert result.stdout.count("interpreter") == (0 if torch.cuda.is_available() else 1)


def test_run_can_recompute_outputs(tmp_path):
    output = run_script(tmp_path, "y.sum().backward()", "--recompute-outputs").stdout
    assert "freed" in output and "recompute_outputs(): 1 outputs rebuilt, 1.0 MiB not saved" in output


@pytest.mark.once
def test_run_names_a_missing_script():
    result = run_python("-m", "gems_dropout", "run", "absent.py")
    assert result.returncode == 2 and "no such file: absent.py" in result.stderr


def test_check_passes_for_every_op():
    output = output_of("-m", "gems_dropout", "check", env=AS_INSTALLED)
    assert torch.__version__ in output and "Device:" in output
    assert re.findall(r"^(\w+) +ok,", output, re.MULTILINE) == list(OPS)
    assert f"Replayer: {'native' if IS_NATIVE else 'Python, because GEMS_DROPOUT_NATIVE is 0'}\n" in output
    assert output.count(" us, stock") == (len(OPS) if torch.cuda.is_available() else 0)
