"""Stock's masks from plain operations, which stand in where a kernel does not load."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import reference
from gems_dropout.rng import stock_stream
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from helpers import DEVICE, DTYPES, THREADS, arrangements, assert_same, generator_at, probabilities, shapes

pytestmark = pytest.mark.once

GPU = reference.Gpu(2**64 - 3, 2**34 - 8, THREADS)


def plain_keep(mask, shape):
    seed, offset = torch.tensor([GPU.seed, GPU.offset], dtype=torch.uint64).view(torch.int64).to(DEVICE)
    return mask.pattern.plain_keep(shape, int(mask.state.threshold), seed, offset)


@hypothesis.settings(max_examples=100)
@hypothesis.given(shapes(1), st.sampled_from(DTYPES), probabilities, st.sampled_from(list(Revision)), st.data())
def test_the_fused_kernels_mask(shape, dtype, keep_probability, revision, data):
    input = data.draw(arrangements(len(shape))).tensor(shape, dtype)
    with generator_at(0), pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock_stream, "PLAIN_BLOCKS", 1)
        draft, (spec,) = draft_for(input)
        keep = plain_keep(stock_stream.draw_fused(draft, spec, keep_probability, revision), shape)
    assert_same(keep, reference.fused_keep(input, keep_probability, GPU, packed=revision is Revision.PACKED)[0])


@hypothesis.given(shapes(1), st.sampled_from(DTYPES), st.sampled_from([0.25, 0.5]))
def test_the_mask_of_noise(shape, dtype, p):
    ones = torch.ones(shape, dtype=dtype, device=DEVICE)
    with generator_at(0):
        mask = stock_stream.draw_noise(draft_for(ones)[0], dtype, shape, ones.stride(), 1 - p, is_needed_again=False)
    assert_same(plain_keep(mask, shape), reference.stock_dropout("dropout_", ones, p, GPU)[0] != 0)
