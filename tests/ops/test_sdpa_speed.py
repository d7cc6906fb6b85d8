import pytest
import torch

import gems_dropout
from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.sdpa import speed
from gems_dropout.ops.sdpa.calls import Backend, SdpaCall
from gems_dropout.runtime import reasons
from gems_dropout.runtime.plan import H100
from sdpa import NAME, by_sdpa, operands, serving

BF16, FP32 = torch.bfloat16, torch.float32
# Backend, the weights' shape, head dimension and dtype, with our measured time over stock's.
TIMED = [
    ("flash", (32, 12, 512, 512), 64, BF16, 0.74),
    ("flash", (16, 16, 1024, 1024), 128, BF16, 0.84),
    ("flash", (4096, 4, 8, 8), 64, BF16, 0.30),
    ("flash", (16, 16, 1024, 1024), 96, BF16, 1.05),
    ("flash", (8, 8, 1024, 1024), 192, BF16, 1.50),
    ("flash", (8, 8, 1024, 1024), 256, BF16, 1.22),
    ("flash", (16, 8, 4096, 77), 40, BF16, 1.17),
    ("efficient", (4, 8, 1024, 1024), 256, BF16, 0.28),
    ("efficient", (2048, 4, 49, 49), 32, BF16, 0.76),
    ("efficient", (8, 12, 1, 4096), 64, BF16, 0.18),
    ("efficient", (4096, 4, 8, 8), 64, BF16, 0.96),
    ("efficient", (16, 12, 512, 512), 64, FP32, 0.74),
    ("efficient", (512, 8, 16, 16), 64, FP32, 0.99),
    ("efficient", (8, 8, 512, 512), 128, FP32, 1.27),
    ("math", (32, 8, 512, 512), 64, BF16, 0.18),
    ("math", (64, 12, 1, 1024), 64, BF16, 0.38),
    ("math", (4096, 4, 8, 8), 64, BF16, 1.04),
    ("math", (16, 12, 512, 512), 64, FP32, 0.71),
    ("math", (256, 8, 65, 65), 64, FP32, 1.29),
    ("math", (8, 8, 512, 512), 128, FP32, 1.41),
]


def is_quicker(backend, shape, depth, dtype, chip=H100):
    problem = Problem(shape, depth, dtype, tf32=False, depth=depth)
    return speed.is_quicker(SdpaCall(Backend(backend), None, problem, p=0.1, scale=1.0), chip)


@pytest.mark.parametrize(("backend", "shape", "depth", "dtype", "ratio"), TIMED, ids=str)
def test_only_clear_gains_are_served(backend, shape, depth, dtype, ratio):
    assert is_quicker(backend, shape, depth, dtype) == (ratio < 0.9)


def test_other_gpus_get_only_the_wide_margins():
    other = H100._replace(is_hopper=False)
    served = {(each[0], each[3]) for each in TIMED if is_quicker(*each[:4], other)}
    assert served == {("efficient", BF16), ("math", BF16)}
    assert not any(is_quicker(*each[:4], other._replace(has_tensor_cores=False)) for each in TIMED)


def test_a_call_that_would_be_slower_is_counted_with_its_reason():
    with serving():
        by_sdpa("math", *operands((64, 4), 2, 2).values(), p=0.1)
    assert gems_dropout.stats()[NAME].stock_calls == {reasons.NOT_QUICKER: 1}
