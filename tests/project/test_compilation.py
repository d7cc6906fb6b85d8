import json
import re

import pytest

import compile_kernels
from helpers import ROOT, output_of

SOURCE = ROOT / "src/gems_dropout"
READ_NO_TENSOR = ("dropout_mask_kernel", "dropout_noise_kernel", "dropout_column_sums_kernel")


def compiled(*arguments):
    environment = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "GEMS_DROPOUT_NATIVE": "0"}
    return [json.loads(line) for line in output_of(compile_kernels.__file__, *arguments, env=environment).splitlines()]


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_attention_fits_64_kb_of_shared_memory(target):
    sizes = [kernel["shared"] for kernel in compiled(target, "--small")]
    assert len(sizes) == 3 * len(compile_kernels.ON_A_SMALL_CHIP) and max(sizes) <= 2**16


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "gfx942"])
def test_attention_with_queries_and_keys_fits_the_chips_shared_memory(target):
    sizes = [kernel["shared"] for kernel in compiled(target, "--products")]
    assert len(sizes) == 6 * len(compile_kernels.PRODUCTS) and max(sizes) <= compile_kernels.SHARED_BYTES[target]


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_without_a_gpu(target):
    kernels = compiled(target, *["--quick"] * (target != "sm_90"))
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
