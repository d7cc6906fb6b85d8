"""Nothing before the first served call starts the CUDA driver, which would break workers that are forked later."""

import pytest
import torch

from helpers import output_of

pytestmark = pytest.mark.once

# As on a MIG slice, where PyTorch has only the driver to ask. Without a GPU, any such question is noted.
WITHOUT_NVML = """
import ctypes, torch
torch.cuda._device_count_nvml = lambda: -1
asked = []
def ask(count=getattr(torch._C, "_cuda_getDeviceCount", lambda: 0)):
    import traceback
    asked.append("".join(traceback.format_stack()))
    return count()
torch._C._cuda_getDeviceCount = ask
torch.cuda._is_compiled = lambda: True
"""
NOT_STARTED = f"""
assert not asked, asked[0]
if {torch.cuda.is_available()}:
    NOT_INITIALIZED = 3
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED
print("untouched")
"""
NO_INTERPRETER = {"TRITON_INTERPRET": None}


@pytest.mark.parametrize("call", ["", "gems_dropout.enable()", "gems_dropout.enable(compiled=True)"])
def test_importing_and_enabling(call):
    program = f"{WITHOUT_NVML}\nimport gems_dropout\n{call}\n{NOT_STARTED}"
    assert "untouched" in output_of("-c", program, env=NO_INTERPRETER)


@pytest.mark.parametrize("flags", [[], ["--fuse", "--compiled"]], ids=["plain", "with all flags"])
def test_the_command(tmp_path, flags):
    (script := tmp_path / "train.py").write_text(WITHOUT_NVML + "import gems_dropout" + NOT_STARTED)
    assert "untouched" in output_of("-m", "gems_dropout", "run", *flags, script, env=NO_INTERPRETER)


def test_the_switch_leaves_inductor_unimported():
    """Importing it asks the driver, which the tests above can see only on a GPU."""
    program = "import sys, gems_dropout; gems_dropout.enable(compiled=True); print(*sys.modules)"
    assert not {"torch._inductor", "torch._dynamo"} & {*output_of("-c", program).split()}
