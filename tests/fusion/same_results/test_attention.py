"""Attention from the queries and keys on: SDPA, and each way to write it out."""

import math

import pytest
import torch
import torch.nn.functional as F

import gems_dropout
from attention import NAME as GIVEN_SCORES
from fusing import (
    Calls,
    assert_close_to,
    assert_faithful,
    fused_function,
    patterns_run,
    sites,
    step,
    stock,
    without_cudnn,
)
from helpers import DEVICE, saved_by, values

BATCH, HEADS, LENGTH, DEPTH = 2, 3, 20, 8
FUTURE = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
PADDING = values(BATCH, 1, 1, LENGTH, seed=7)


def operands(length=LENGTH, dtype=torch.float32):
    factors = [values(BATCH, length, HEADS, DEPTH, dtype=dtype, seed=seed).transpose(1, 2) for seed in range(3)]
    return *factors, values(HEADS, length, length, dtype=dtype, seed=3)


def attend(scores, v):
    return F.dropout(scores.softmax(-1), 0.2) @ v


def in_place(q, k, v, bias):
    scores = q @ k.mT
    scores /= 3
    scores += bias
    scores.masked_fill_(FUTURE, -1e4)
    return attend(scores, v)


def with_heads_in_the_batch(q, k, v, bias):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    scores = torch.bmm(q, k.mT) + bias.repeat(BATCH, 1, 1)
    scores = (scores.view(BATCH, HEADS, LENGTH, LENGTH) + PADDING).view(-1, LENGTH, LENGTH)
    return torch.bmm(F.dropout(scores.softmax(-1), 0.2), v)


def with_baddbmm(q, k, v, bias):
    q, k, v = (each[0] for each in (q, k, v))
    return attend(bias.baddbmm(batch1=q, batch2=k.mT, alpha=0.3).masked_fill(FUTURE, -math.inf), v)


def with_einsum(q, k, v, bias):
    weights = F.dropout((torch.einsum("bhid,bhjd->bhij", q, k) / math.sqrt(q.size(-1))).softmax(-1), 0.2)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def filled_with_a_new_tensor(q, k, v, bias):
    scores = q @ k.mT
    least = torch.full([], torch.finfo(scores.dtype).min, dtype=scores.dtype, device=DEVICE)
    return attend(scores.where(~FUTURE.expand_as(scores), least), v)


WRITTEN_OUT = {
    "in place": in_place,
    "heads in the batch": with_heads_in_the_batch,
    "baddbmm": with_baddbmm,
    "einsum": with_einsum,
    "a fill with a new tensor": filled_with_a_new_tensor,
    "shared keys and values": lambda q, k, v, bias: attend(q @ k[:, :1].mT + bias, v[:, :1]),
    "heads that are merged": lambda q, k, v, bias: attend(q @ k.mT, v).transpose(1, 2).reshape(BATCH, LENGTH, -1).sin(),
    "heads that are permuted": lambda q, k, v, bias: attend(q @ k.mT, v).permute(0, 2, 1, 3).contiguous() * 1,
    "an output that is only viewed": lambda q, k, v, bias: attend(q @ k.mT, v).transpose(1, 2) * 1,
}
WITH_AN_ODD_STEP = {
    "a soft cap": lambda q, k, v, bias: attend((q @ k.mT).tanh() + bias, v),
    "a fill ahead of a bias": lambda q, k, v, bias: attend((q @ k.mT).masked_fill(FUTURE, -3.0) + bias, v),
    "shared queries": lambda q, k, v, bias: attend(q[:1] @ k.mT, v),
    "biases in two shapes": lambda q, k, v, bias: attend(
        ((q @ k.mT + PADDING).flatten(0, 1) + bias[0]), v.flatten(0, 1)
    ),
    "a scale after baddbmm": lambda q, k, v, bias: attend(bias.baddbmm(q[0], k[0].mT) * 2, v[0]),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_no_tensor_of_the_scores_size_is_made(name):
    fused = assert_faithful(Calls(WRITTEN_OUT[name]), *operands())
    assert patterns_run(fused) == {"attention"} and "softmax" not in gems_dropout.fused_code(fused)


@pytest.mark.parametrize("name", WITH_AN_ODD_STEP)
def test_after_an_odd_step_the_scores_go_in(name):
    assert patterns_run(assert_faithful(Calls(WITH_AN_ODD_STEP[name]), *operands())) == {GIVEN_SCORES}


def test_where_its_kernels_would_be_slower_the_scores_go_in(monkeypatch):
    monkeypatch.setattr("gems_dropout.fusion.patterns.attention.beats_given_scores", lambda *_: False)
    assert patterns_run(assert_faithful(Calls(in_place), *operands())) == {GIVEN_SCORES}


def test_the_output_is_written_where_its_next_copy_would_put_it():
    fused = fused_function(WRITTEN_OUT["heads that are merged"])
    saved = saved_by(lambda: fused(*[each.requires_grad_() for each in operands()]))
    assert len({each.data_ptr() for each in saved if each.numel() == BATCH * HEADS * LENGTH * DEPTH}) == 4


def test_changing_lengths_with_views_between_the_steps():
    def function(q, k, v, bias):
        scores = (q @ k.mT).flatten(0, 1) / math.sqrt(q.size(2))
        scores = scores.view(-1, HEADS, *scores.shape[1:]) + bias
        return attend(scores.view(-1, scores.size(-2), scores.size(-1)), v.flatten(0, 1))

    fused = fused_function(function)
    for length in (5, 9, 12):
        assert_close_to(*[step(each, *operands(length), backend=stock) for each in (fused, Calls(function))])
    assert patterns_run(fused) == {"attention"}


SDPA = {
    "plain": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, scale=0.3),
    "causal": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, None, 0.2, is_causal=True),
    "a bias": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, 0.2),
    "a mask": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, ~FUTURE, 0.2),
    "groups": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], None, 0.2, enable_gqa=True),
}


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", SDPA)
def test_sdpa_has_stocks_mask_with_no_switch(launches, name, autocast):
    fused, options = fused_function(SDPA[name]), {"autocast": autocast}
    ours, theirs = (
        step(fused, *operands(), backend=without_cudnn, **options),
        step(Calls(SDPA[name]), *operands(), backend=stock, **options),
    )
    tolerance = 0.06 if autocast else 2e-4
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    assert patterns_run(fused) == {"attention"} and "dropout_attention_keys_kernel" in launches
    assert ours.offset == theirs.offset and ours.outputs[0].stride() == theirs.outputs[0].stride()


def test_sdpa_goes_by_the_backends_that_are_allowed_in_each_call():
    fused = fused_function(SDPA["plain"])
    with without_cudnn():
        fused(*operands())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        fused(*operands())
    assert sites(fused)[""].fused_calls == 1 and "math backend was asked for alone" in sites(fused)[""].reason
    assert not gems_dropout.stats()["scaled_dot_product_attention"].triton_calls


def test_keys_that_are_filled_with_a_finite_number_keep_their_weight_in_whole_tiles():
    is_padding = torch.arange(400, device=DEVICE) > 50
    model = Calls(lambda q, k, v: attend((q @ k.mT).masked_fill(is_padding, -1.0), v))
    fused = assert_faithful(model, values(1, 5, DEPTH), values(1, 400, DEPTH, seed=1), values(1, 400, DEPTH, seed=2))
    assert patterns_run(fused) == {"attention"}
