"""Stock's masks from plain operations, as packed bits, and from a draw that lies in memory."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

import reference
from gems_dropout.compiled.bits import write_bits
from gems_dropout.ops.common.elementwise import write_mask
from gems_dropout.rng import philox, stock_stream
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.plan import Draw
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan, draft_for
from helpers import DEVICE, DTYPES, THREADS, arrangements, assert_same, generator_at, probabilities, shapes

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


def run(draft, results, draw, *arguments):
    plan = LoadedPlan(draft.finish(*results)._replace(advance=0), DEVICE)
    return python_replayer.run(plan, arguments, draw=draw)


@hypothesis.given(shapes(1), st.sampled_from(DTYPES), st.sampled_from(list(Revision)), st.data())
def test_eight_to_a_byte(shape, dtype, revision, data):
    input = data.draw(arrangements(len(shape))).tensor(shape, dtype)
    with generator_at(0):
        draft, (spec,) = draft_for(input)
        bits = write_bits(draft, stock_stream.draw_fused(draft, spec, 0.7, revision), shape, tuple(range(len(shape))))
    (packed,) = run(draft, [bits], Draw(GPU.seed, GPU.offset), input)
    keep = np.unpackbits(packed.cpu().numpy(), bitorder="little")[: input.numel()].reshape(shape)
    expected, _ = reference.fused_keep(input, 0.7, GPU, packed=revision is Revision.PACKED)
    assert_same(torch.from_numpy(keep).bool(), expected)


def test_a_captured_draw_is_read_from_memory_and_noted_for_backward():
    input = torch.ones(64, device=DEVICE)
    state = torch.tensor([GPU.seed, GPU.offset - 4], dtype=torch.uint64).view(torch.int64).to(DEVICE)
    with generator_at(0):
        (draft, (spec,)), (again, (_, held)) = draft_for(input), draft_for(input, state)
    draft.is_captured = True
    mask = stock_stream.draw_fused(draft, spec, 0.7, Revision.PACKED, is_needed_again=True)
    keep = write_mask(draft, mask, draft.empty(torch.bool, (64,), (1,)))
    keep, noted = run(draft, [keep, *mask.held], Draw(state.data_ptr(), 4, state[1:].data_ptr()), input)
    redrawn = write_mask(again, mask.again(held), again.empty(torch.bool, (64,), (1,)))
    assert_same([keep, *run(again, [redrawn], Draw(), input, noted)], [reference.fused_keep(input, 0.7, GPU)[0]] * 2)


@hypothesis.given(st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 4))
def test_the_host_finds_each_blocks_first_word(key, low):
    lows, highs = np.arange(3, dtype=np.uint64)[:, None] + np.uint64(low), np.arange(0, 2**32, 2**29, dtype=np.uint64)
    assert (philox.first_words(key, lows, highs) == reference.philox(key, lows, highs)[..., 0]).all()
