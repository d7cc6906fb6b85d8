"""Attention in the libraries' own models."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from attention import NAME
from benchmark.workloads import enable_checkpointing
from families import FAMILIES, call, family
from fusing import (
    assert_close_to,
    assert_faithful,
    patterns_run,
    seeded,
    sites,
    step,
    stock,
    vision_library,
    without_cudnn,
)
from helpers import DEVICE, values

pytestmark = pytest.mark.no_cover  # It would double the time, and the gate does without.


def attention_sites(model):
    return [site for site in sites(model).values() if site.pattern in (NAME, "attention")]


def assert_ran_fused(model):
    found = attention_sites(model)
    assert found and all(site.fused_calls and not site.unfused_calls for site in found), gems_dropout.fusion_report(
        model
    )


@pytest.mark.parametrize("mode", ["plain", "weights", "checkpointed", "reentrant"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_runs_fused(name, mode):
    model = family(name)
    if mode in ("checkpointed", "reentrant") and model.supports_gradient_checkpointing:
        enable_checkpointing(model, {"use_reentrant": mode == "reentrant"})

    def gradients(model):
        """A reentrant checkpoint takes no `autograd.grad`."""
        hidden, weights = call(model, output_attentions=mode == "weights")
        results = [hidden, *[each for group in weights for each in group]]
        sum((each * values(*each.shape)).sum() for each in results).backward()
        return [
            each.detach().requires_grad_() * 1
            for each in (*results, *[each.grad for each in model.parameters() if each.grad is not None])
        ]

    assert_ran_fused(assert_faithful(model, call=gradients))


@pytest.mark.parametrize("name", ["bert", "gpt2", "deberta-v2"])
def test_under_autocast_a_family_keeps_its_masks_and_dtypes(name):
    model = family(name)
    fused, options = gems_dropout.fuse(copy.deepcopy(model)), {"call": functools.partial(call, output_attentions=True)}
    ours, theirs = (step(each, autocast=torch.bfloat16, backend=stock, **options) for each in (fused, model))
    torch.testing.assert_close(ours.outputs, theirs.outputs, rtol=0.05, atol=0.05)
    assert ours.offset == theirs.offset and torch.equal(ours.outputs[1] == 0, theirs.outputs[1] == 0)
    assert_ran_fused(fused)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "llama"])
def test_a_family_runs_from_the_queries_and_keys_on_with_no_switch(launches, name, implementation):
    model = gems_dropout.fuse(family(name, implementation))
    with without_cudnn():
        call(model)
    assert {site.pattern for site in attention_sites(model)} == {"attention"} and "dropout_attention_kernel" in launches
    assert_ran_fused(model)


def _masks(kind):
    future = torch.ones(7, 7, dtype=torch.bool, device=DEVICE).triu(1)
    return {
        "none": {},
        "bool": {"attn_mask": future},
        "causal": {"attn_mask": future, "is_causal": True},
        "float, for each head": {"attn_mask": values(4, 7, 7), "average_attn_weights": False},
        "padding": {"key_padding_mask": future[3:5]},
        "float padding and mask": {"key_padding_mask": values(2, 7), "attn_mask": values(7, 7)},
    }[kind]


@pytest.mark.parametrize(
    "kind", ["none", "bool", "causal", "float, for each head", "padding", "float padding and mask"]
)
def test_multihead_attention_with_each_kind_of_mask(kind):
    model = seeded(nn.MultiheadAttention, 16, 2, dropout=0.2, batch_first=True)
    assert_ran_fused(assert_faithful(model, values(2, 7, 16), call=lambda model, x: model(x, x, x, **_masks(kind))))


def test_multihead_attention_with_extra_keys_in_a_checkpoint():
    model = seeded(nn.MultiheadAttention, 16, 2, dropout=0.2, add_bias_kv=True, add_zero_attn=True, kdim=8, vdim=8)
    in_checkpoint = lambda model, x, y: checkpoint(model, x, y, y, use_reentrant=False)  # noqa: E731
    assert_ran_fused(assert_faithful(model, values(5, 16), values(9, 8), call=in_checkpoint))


@pytest.mark.parametrize("kind", ["none", "causal", "float padding and mask"])
@pytest.mark.parametrize("needs_weights", [False, True])
def test_multihead_attention_whose_weights_nobody_reads(needs_weights, kind):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, dropout=0.2, batch_first=True)

        def forward(self, x, masks):
            return self.attention(x, x, x, need_weights=needs_weights, **masks)[0]

    fused = assert_faithful(seeded(Block), values(2, 7, 16), call=lambda model, x: model(x, _masks(kind)))
    assert patterns_run(fused) == {"attention"}


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_timms_attention_is_fused_either_way(is_checkpointed):
    model = seeded(vision_library("timm").models.vision_transformer.Attention, 16, 2, attn_drop=0.2)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    run = functools.partial(checkpoint, use_reentrant=False) if is_checkpointed else None
    for calls_sdpa in (True, False):
        model.fused_attn = fused.fused_attn = calls_sdpa
        assert_close_to(*[step(each, values(2, 9, 16), backend=stock, call=run) for each in (fused, model)])
    assert_ran_fused(fused)
