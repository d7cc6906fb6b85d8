import platform
import re

import torch
import triton

from gems_dropout.runtime.replayers.native.compiler import compiler_version
from gems_dropout.stock.table import OPS
from helpers import IS_NATIVE, output_of


def test_check_describes_the_machine_and_passes_for_every_op():
    output = output_of("-m", "gems_dropout", "check", env={"TRITON_INTERPRET": None})
    assert all(each in output for each in (torch.__version__, triton.__version__, platform.python_version(), "Device:"))
    assert re.search(r"^Compiler: .*\d+\.\d+", output, re.MULTILINE)
    assert re.findall(r"^(\w+) +ok,", output, re.MULTILINE) == list(OPS)
    assert re.findall(r"^(\w+) attention +ok$", output, re.MULTILINE) == ["flash", "efficient", "math"]
    assert f"Replayer: {'native' if IS_NATIVE else 'Python, because GEMS_DROPOUT_NATIVE is 0'}\n" in output
    assert output.count(" us, stock") == (len(OPS) if torch.cuda.is_available() else 0)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "absent++ -g")
    assert compiler_version().startswith("none, since absent++ cannot be run")
