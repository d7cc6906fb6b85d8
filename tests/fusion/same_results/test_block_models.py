"""Whole blocks of real models run fused, and can skip their dropped samples."""

import copy

import pytest
import torch
import transformers

import gems_dropout
from benchmark.small_gpt import Block, Sdpa
from fusing import assert_close_to, assert_faithful, seeded, step, vision_library
from helpers import DEVICE, values

pytestmark = pytest.mark.no_cover  # It would double the time, and the gate does without.
IMAGES, TOKENS = values(6, 3, 32, 32), torch.arange(16, device=DEVICE).view(2, 8)
TEXT = {"vocab_size": 50, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
VISION = {"hidden_size": 32, "num_attention_heads": 2, "image_size": 32, "patch_size": 8, "drop_path_rate": 0.5}


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, attn_pdrop=0.0, **TEXT))


def gpt_neo():
    sizes = {"num_layers": 1, "attention_types": [[["global"], 1]], "hidden_size": 32, "num_heads": 2}
    return transformers.GPTNeoModel(transformers.GPTNeoConfig(resid_dropout=0.1, **sizes, **TEXT))


def nano_gpt():
    block = Block(Sdpa(32, 2), 32)
    block.attention.drop_weights.p = 0.0
    return block


def timms_vit(**settings):
    return vision_library("timm").models.VisionTransformer(32, 8, num_classes=4, embed_dim=32, num_heads=2, **settings)


def timms_swin():
    sizes = {"embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
    return vision_library("timm").models.SwinTransformer(32, num_classes=4, drop_path_rate=0.5, **sizes)


def timms_convnext():
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 16), "patch_size": 2}
    return vision_library("timm").models.ConvNeXt(num_classes=4, drop_path_rate=0.5, **sizes)


def torchvisions_convnext():
    convnext = vision_library("torchvision").models.convnext
    return convnext.ConvNeXt(
        [convnext.CNBlockConfig(8, 16, 2), convnext.CNBlockConfig(16, None, 1)], 0.5, num_classes=4
    )


def torchvisions_swin():
    sizes = {"patch_size": [4, 4], "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": [4, 4]}
    return vision_library("torchvision").models.SwinTransformer(stochastic_depth_prob=0.5, num_classes=4, **sizes)


def beit():
    config = transformers.BeitConfig(
        num_hidden_layers=2, intermediate_size=32, use_relative_position_bias=True, **VISION
    )
    return transformers.BeitModel(config)


ACROSS_BORDERS = {
    "gpt2": (gpt2, TOKENS),
    "gpt-neo": (gpt_neo, TOKENS),
    "nanogpt": (nano_gpt, values(2, 8, 32)),
    "vit": (lambda: timms_vit(depth=1, proj_drop_rate=0.1), IMAGES),
}
# With the number of blocks whose rate is not 0, and whether they are pre-norm blocks of two branches.
STOCHASTIC_DEPTH = {
    "deit3": (lambda: timms_vit(depth=2, drop_path_rate=0.5, init_values=0.5), 1, True),
    "swin": (timms_swin, 2, True),
    "convnext": (timms_convnext, 3, False),
    "torchvision's convnext": (torchvisions_convnext, 2, False),
    "torchvision's swin": (torchvisions_swin, 2, True),
    "beit": (beit, 1, True),
    "dinov2": (lambda: transformers.Dinov2Model(transformers.Dinov2Config(num_hidden_layers=3, **VISION)), 3, True),
}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def joins(model, pattern):
    return [site for site in gems_dropout.fusion_report(model) if pattern in (site.pattern or "") and site.fused_calls]


@pytest.mark.parametrize("name", ACROSS_BORDERS)
def test_both_sums_of_a_block_join_their_dropouts(launches, name):
    make, input = ACROSS_BORDERS[name]
    found = joins(assert_faithful(seeded(make), input), "dropout, residual")
    patterns = [each for site in found for each in site.pattern.split("; ") if "residual" in each]
    # A small model is one graph, so the last sum may also have its norm.
    assert len(patterns) == 2 and not any(site.unfused_calls for site in found)
    assert [*launches].count("dropout_add_norm_kernel") == patterns.count("dropout, residual, norm") > 0


@pytest.mark.parametrize("name", STOCHASTIC_DEPTH)
def test_stochastic_depth_runs_fused(launches, name):
    make, blocks, is_pre_norm = STOCHASTIC_DEPTH[name]
    found = joins(assert_faithful(seeded(make), IMAGES), "drop path")
    assert len(found) == blocks and not any(site.unfused_calls for site in found)
    counts = [[*launches].count(kernel) for kernel in ("drop_path_add_kernel", "dropout_add_norm_kernel")]
    assert counts == [blocks, blocks * is_pre_norm]


@pytest.mark.parametrize("name", STOCHASTIC_DEPTH)
def test_each_branch_skips(name):
    make, blocks, _ = STOCHASTIC_DEPTH[name]
    model = seeded(make)
    fused, expected = gems_dropout.fuse(copy.deepcopy(model), skip_dropped=True), step(model, IMAGES)
    for _ in range(2):
        assert_close_to(step(fused, IMAGES), expected)
    assert [site.reason for site in joins(fused, "drop path")] == [None] * blocks


@pytest.mark.gpu
@pytest.mark.parametrize("name", STOCHASTIC_DEPTH)
def test_each_branch_skips_under_autocast(name):
    make, blocks, _ = STOCHASTIC_DEPTH[name]
    model = seeded(make)
    fused = gems_dropout.fuse(copy.deepcopy(model), skip_dropped=True)
    ours, theirs = [step(each, IMAGES, autocast=torch.bfloat16) for each in (fused, fused, model)][1:]
    assert ours.offset == theirs.offset and [site.reason for site in joins(fused, "drop path")] == [None] * blocks
    assert (ours.outputs[0] - theirs.outputs[0]).float().norm() < 0.05 * theirs.outputs[0].float().norm()
