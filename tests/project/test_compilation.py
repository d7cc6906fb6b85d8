import json
import re

import pytest

import compile_kernels
from helpers import ROOT, output_of

SOURCE = ROOT / "src/gems_dropout"
READ_NO_TENSOR = ("dropout_mask_kernel", "dropout_noise_kernel", "dropout_column_sums_kernel")

pytestmark = pytest.mark.once


@pytest.mark.parametrize("target", compile_kernels.TARGETS)
def test_every_kernel_compiles_without_a_gpu(target):
    environment = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "GEMS_DROPOUT_NATIVE": "0"}
    output = output_of(compile_kernels.__file__, target, *["--quick"] * (target != "sm_90"), env=environment)
    kernels = [json.loads(line) for line in output.splitlines()]
    defined = {
        ".".join([*file.relative_to(SOURCE.parent).with_suffix("").parts, name])
        for file in SOURCE.rglob("*.py")
        for name in re.findall(r"@triton.jit\ndef (\w+_kernel|_draw_\w+|_keep_row\w+|_read)\(", file.read_text())
    }
    assert {name for kernel in kernels for name in kernel["functions"]} == defined
    assert [kernel for kernel in kernels if not (kernel["bytes"] and kernel["agree"])] == []
    if target == "sm_90":
        fast = [kernel for kernel in kernels if kernel["case"] in compile_kernels.FAST]
        assert [
            kernel for kernel in fast if not kernel["wide"] and not kernel["functions"][0].endswith(READ_NO_TENSOR)
        ] == []
