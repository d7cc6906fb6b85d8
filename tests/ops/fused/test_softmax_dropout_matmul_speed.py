"""The choice between our attention and stock's, against times from an H100 that took no part in the fit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gems_dropout.ops.attention.problem import Problem
from gems_dropout.ops.fused.softmax_dropout_matmul.speed import Work, check_speed
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import H100


def work(shape, width, dtype, *, folded_steps=0, dropped_dtype=None, tf32=False, chip=H100):
    return Work(Problem(shape, width, dtype, tf32), chip, folded_steps, dropped_dtype or dtype)


def is_fused(work):
    try:
        check_speed(work)
    except Declined:
        return False
    return True


# With the microseconds of stock's forward and backward, and of ours.
MEASURED = [
    (work((10, 8192, 64), 64, torch.bfloat16), 86, 165),
    (work((1, 2816, 2813), 64, torch.bfloat16), 181, 275),
    (work((992, 65, 65), 64, torch.bfloat16), 186, 106),
    (work((10, 8192, 64), 128, torch.bfloat16, folded_steps=2), 158, 324),
    (work((41943, 10, 10), 128, torch.bfloat16, folded_steps=2), 986, 630),
    (work((992, 65, 65), 128, torch.bfloat16, folded_steps=2), 329, 153),
    (work((11, 8192, 61), 64, torch.float32), 461, 1018),
    (work((1, 2816, 2816), 64, torch.float32), 291, 455),
    (work((992, 65, 65), 64, torch.float32), 214, 297),
    (work((4963, 65, 13), 128, torch.float32), 459, 910),
    (work((41943, 10, 10), 128, torch.float32), 1061, 1384),
]


@pytest.mark.parametrize(("work", "stocks", "ours"), MEASURED)
def test_the_quicker_way_is_taken(work, stocks, ours):
    assert is_fused(work) == (ours < stocks)


@given(st.integers(96, 4096), st.integers(32, 2048), st.sampled_from([32, 64, 80, 128]))
def test_self_attention_under_autocast_is_fused_at_any_length(matrices, length, width):
    assert is_fused(work((matrices, length, length), width, torch.bfloat16, dropped_dtype=torch.float32))


def test_a_call_that_waits_for_the_host_is_fused_even_if_its_kernels_are_slower():
    small = work((1, 16, 1024), 64, torch.float32)
    assert small.our_time() > small.stocks_time()
    assert is_fused(small)


def test_steps_that_are_folded_in_count_against_stock():
    bare, folding = (work((3404, 80, 80), 64, torch.float32, tf32=True, folded_steps=count) for count in (0, 3))
    assert is_fused(folding)
    assert not is_fused(bare)


def test_fewer_matrices_fill_a_smaller_gpu():
    chips = H100, H100._replace(multiprocessors=20)
    assert [is_fused(work((10, 8192, 64), 64, torch.bfloat16, chip=chip)) for chip in chips] == [False, True]


def test_a_gpu_without_tensor_cores_is_left_to_stock():
    with pytest.raises(Declined, match="below sm_80"):
        check_speed(work((96, 512, 512), 64, torch.float16, chip=H100._replace(has_tensor_cores=False)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_fp32_values_can_be_too_wide(dtype):
    assert is_fused(work((1, 16, 16), 256, dtype)) == (dtype == torch.bfloat16)


def test_changing_lengths_pad_our_tiles_and_not_stocks():
    fixed = work((4096, 24, 24), 64, torch.bfloat16)
    changing = fixed._replace(problem=fixed.problem._replace(has_changing_lengths=True))
    assert changing.stocks_time() == fixed.stocks_time() and changing.our_time() > fixed.our_time()
