"""Small real models train alike, fused and unfused, from one seed."""

import contextlib
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import gems_dropout
from fusing import patterns_run, seeded, stock, vision_library, without_cudnn
from helpers import DEVICE, ON_GPU, values

pytestmark = pytest.mark.no_cover  # It would double the time, and the gate does without.
STEPS = 12
TOKENS, IMAGES = torch.arange(32, device=DEVICE).view(4, 8) * 7 % 20, values(8, 3, 16, 16)
SIZES = {"vocab_size": 20, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


def of_tokens(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def of_images(model):
    return F.cross_entropy(model(IMAGES), torch.arange(8, device=DEVICE) % 4)


def lora():
    config = peft.LoraConfig(r=8, lora_alpha=64, lora_dropout=0.2, target_modules=["v_proj", "down_proj", "lm_head"])
    return peft.get_peft_model(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)), config)


def attention(implementation="eager"):
    return transformers.BertForMaskedLM(transformers.BertConfig(attn_implementation=implementation, **SIZES))


def blocks():
    config = transformers.GPT2Config(vocab_size=20, n_embd=32, n_head=1, n_layer=1, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def vision():
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 2, "init_values": 0.5, "drop_path_rate": 0.4}
    return vision_library("timm").models.VisionTransformer(16, 8, num_classes=4, **sizes)


def losses(model, loss_of, seed=0, backend=stock):
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    torch.manual_seed(seed)
    with backend():
        for _ in range(STEPS):
            (loss := loss_of(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.detach())
    return torch.stack(found)


def assert_trains_alike(ours, make, loss_of, backend=stock):
    stocks, others = (losses(seeded(make), loss_of, seed, backend) for seed in (0, 1))
    assert stocks[-1] < 0.9 * stocks[0] and (ours - stocks).abs().max() < 0.02 * (others - stocks).abs().max()


@pytest.mark.parametrize(
    ("make", "loss_of", "pattern"),
    [
        (lora, of_tokens, "dropout, linear"),
        (attention, of_tokens, "attention"),
        (blocks, of_tokens, "dropout, residual, norm"),
        (vision, of_images, "drop path, residual"),
    ],
)
def test_the_losses_fall_and_stay_far_closer_than_another_seeds(make, loss_of, pattern):
    fused = gems_dropout.fuse(seeded(make), skip_dropped=True)
    assert_trains_alike(losses(fused, loss_of), make, loss_of)
    assert any(
        pattern in (site.pattern or "") and site.fused_calls == STEPS for site in gems_dropout.fusion_report(fused)
    )


@pytest.mark.usefixtures("compiler")
def test_with_inductor():
    fused = gems_dropout.fuse(seeded(attention), inductor=True)
    assert_trains_alike(losses(fused, of_tokens), attention, of_tokens)
    assert patterns_run(fused) == {"attention", "inductor"}


def test_with_the_switch_for_attention():
    """The CPU's own SDPA has other masks. Eager attention has those of the math backend, which a CPU takes."""

    @contextlib.contextmanager
    def switched_on():
        with without_cudnn(), gems_dropout.use_gems(attention=True, min_elements=0):
            yield

    make = functools.partial(attention, "sdpa")
    ours = losses(seeded(make), of_tokens, backend=switched_on)
    assert gems_dropout.stats()["scaled_dot_product_attention"].triton_calls == STEPS
    assert_trains_alike(ours, *((make, of_tokens) if ON_GPU else (attention, of_tokens, gems_dropout.use_gems)))
