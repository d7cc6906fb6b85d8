"""Training steps as people write them: library defaults, fp32 weights under bf16 autocast, and random data."""

import functools
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn

from benchmark.small_gpt import Block, Sdpa, WrittenOut


class Workload(NamedTuple):
    model: nn.Module
    loss: Callable[[], torch.Tensor]
    autocast: bool = True
    even_at_zero: bool = False
    skip_dropped: bool = False
    avoids_cudnn: bool = False
    choose_batch: Callable[[int], None] | None = None  # by the step's number, if the batches differ

    @property
    def fuse_settings(self) -> dict[str, bool]:
        return {"even_at_zero": self.even_at_zero, "skip_dropped": self.skip_dropped}


def _tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(5, 20000, (batch, length))


def _mean_square(output: torch.Tensor) -> torch.Tensor:
    return output.float().square().mean()


def _language_model(model: nn.Module, **inputs: torch.Tensor) -> Workload:
    return Workload(model, lambda: model(**inputs).loss)


def _classifier(model: nn.Module, batch: int, length: int) -> Workload:
    """Every second sequence ends in a quarter of padding."""
    lengths = torch.tensor([length, length - length // 4]).repeat(batch // 2)
    is_token = (torch.arange(length) < lengths[:, None]).long()
    labels = torch.randint(2, (batch,))
    return _language_model(model, input_ids=_tokens(batch, length), attention_mask=is_token, labels=labels)


def enable_checkpointing(model: nn.Module, settings: dict[str, bool] | None = None) -> None:
    """For a model of transformers, which has renamed the method."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(settings)


def bert(batch: int, length: int, *, attention: str = "sdpa") -> Workload:
    import transformers

    model = transformers.BertForSequenceClassification(transformers.BertConfig(attn_implementation=attention))
    return _classifier(model, batch, length)


def _of_changing_length(at_length: Callable[[int], Workload], lengths: range) -> Workload:
    """As in padding to each batch's longest sequence, no length comes again for many steps."""
    batches, chosen = [*map(at_length, random.Random(0).sample(lengths, len(lengths)))], 0

    def choose_batch(step: int) -> None:
        nonlocal chosen
        chosen = step % len(batches)

    return batches[0]._replace(loss=lambda: batches[chosen].loss(), choose_batch=choose_batch)


def with_new_lengths(classifier: Callable[[int, int], Workload], batch: int, lengths: range) -> Workload:
    return _of_changing_length(functools.partial(_classifier, classifier(batch, max(lengths)).model, batch), lengths)


def gpt2(batch: int, length: int) -> Workload:
    import transformers

    return _next_tokens(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), batch, length)


def t5(batch: int, length: int) -> Workload:
    """T5-small, with targets a quarter as long as the inputs."""
    import transformers

    config = transformers.T5Config(decoder_start_token_id=0, use_cache=False)
    model = transformers.T5ForConditionalGeneration(config)
    return _language_model(model, input_ids=_tokens(batch, length), labels=_tokens(batch, length // 4))


def t5_with_row_major_bias(batch: int, length: int) -> Workload:
    """Releases of transformers differ in the order of the bias's dimensions in memory, which decides SDPA's backend."""

    def laid_out(compute_bias: Callable[..., torch.Tensor], *arguments: object, **options: object) -> torch.Tensor:
        return compute_bias(*arguments, **options).contiguous()

    workload = t5(batch, length)
    for module in workload.model.modules():
        if hasattr(module, "relative_attention_bias"):
            module.compute_bias = functools.partial(laid_out, module.compute_bias)
    return workload


def vit(batch: int) -> Workload:
    import timm

    model = timm.create_model("vit_base_patch16_224", proj_drop_rate=0.1, drop_path_rate=0.1)
    images = torch.randn(batch, 3, 224, 224)
    return Workload(model, lambda: _mean_square(model(images)))


def vision(name: str, batch: int, *, rate: float, is_uniform: bool = False, skips: bool = False) -> Workload:
    """With stochastic depth. timm raises its rate with depth, and DeiT III and DINOv2 keep it uniform."""
    import timm

    model, images = timm.create_model(name, drop_path_rate=rate), torch.randn(batch, 3, 224, 224)
    for block in model.blocks if is_uniform else ():
        block.drop_path1, block.drop_path2 = timm.layers.DropPath(rate), timm.layers.DropPath(rate)
    return Workload(model, lambda: _mean_square(model(images)[..., 0]), skip_dropped=skips)


def encoder(batch: int, length: int) -> Workload:
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), num_layers=6)
    input = torch.randn(batch, length, 512)
    return Workload(model, lambda: _mean_square(model(input)[..., 0]))


def small_gpt(attention: type[nn.Module], batch: int, length: int) -> Workload:
    model, input = nn.Sequential(*[Block(attention(512, 8), 512) for _ in range(6)]), torch.randn(batch, length, 512)
    return Workload(model, lambda: _mean_square(model(input)[..., 0]))


def mpnet(batch: int, length: int) -> Workload:
    import transformers

    return _classifier(transformers.MPNetForSequenceClassification(transformers.MPNetConfig()), batch, length)


def deberta(batch: int, length: int) -> Workload:
    """DeBERTa-v3-base."""
    import transformers

    config = transformers.DebertaV2Config(
        hidden_size=768,
        pooler_hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=12,
        num_attention_heads=12,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    return _classifier(transformers.DebertaV2ForSequenceClassification(config), batch, length)


SMALL_LLAMA = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


def _llama(layers: int, sizes: Mapping[str, int]) -> nn.Module:
    import transformers

    config = transformers.LlamaConfig(use_cache=False, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16()


def _with_adapters(base: nn.Module, *, rank: int = 16, p: float = 0.05, is_checkpointed: bool) -> nn.Module:
    """In fp32, on every Linear."""
    import peft

    model = peft.get_peft_model(base, peft.LoraConfig(r=rank, lora_dropout=p, target_modules="all-linear"))
    if is_checkpointed:
        enable_checkpointing(model, {"use_reentrant": False})
        model.enable_input_require_grads()
    return model


def _next_tokens(model: nn.Module, batch: int, length: int) -> Workload:
    tokens = _tokens(batch, length)
    return _language_model(model, input_ids=tokens, labels=tokens)


def lora(
    batch: int,
    length: int,
    *,
    rank: int = 16,
    p: float = 0.05,
    layers: int = 8,
    sizes: Mapping[str, int] = SMALL_LLAMA,
    is_checkpointed: bool = False,
    autocast: bool = True,
) -> Workload:
    model = _with_adapters(_llama(layers, sizes), rank=rank, p=p, is_checkpointed=is_checkpointed)
    return _next_tokens(model, batch, length)._replace(autocast=autocast, even_at_zero=not p)


def _quantise(llama: nn.Module) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, linear in [*llama.model.named_modules()]:
        if isinstance(linear, nn.Linear):
            quantised = Linear4bit(*linear.weight.shape[::-1], bias=False, compute_dtype=torch.bfloat16, device="meta")
            quantised.weight = Params4bit(linear.weight.data, requires_grad=False, quant_type="nf4", module=quantised)
            llama.model.set_submodule(name, quantised.to(linear.weight.device))
    llama.is_loaded_in_4bit = True


def _apply_liger(llama: nn.Module) -> None:
    """It also changes all later Llamas of this process."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=llama)


def fine_tuning(prepare: Callable[[nn.Module], None] | None = None, *, has_bf16_adapters: bool = True) -> Workload:
    """LoRA with checkpointing and about 4 x 800 tokens, as trl runs it. cuDNN would plan anew for each length."""
    base = _llama(8, LLAMA_8B)
    if prepare:
        prepare(base)
    model = _with_adapters(base, is_checkpointed=True)
    for parameter in [each for each in model.parameters() if each.requires_grad and has_bf16_adapters]:
        parameter.data = parameter.data.bfloat16()
    return _of_changing_length(functools.partial(_next_tokens, model, 4), range(700, 900))._replace(avoids_cudnn=True)


def roberta_lora(batch: int, length: int, *, rank: int) -> Workload:
    """All in fp32."""
    import peft
    import transformers

    base = transformers.RobertaForSequenceClassification(transformers.RobertaConfig())
    config = peft.LoraConfig(r=rank, lora_dropout=0.1, target_modules="all-linear", task_type="SEQ_CLS")
    return _classifier(peft.get_peft_model(base, config), batch, length)._replace(autocast=False)


wide_lora = functools.partial(lora, batch=4, length=2048, layers=4, sizes=LLAMA_8B)
deit3_large = functools.partial(vision, "deit3_large_patch16_224", 128, rate=0.4, is_uniform=True, skips=True)

GROUPS: dict[str, dict[str, Callable[[], Workload]]] = {
    "LoRA": {
        "lora 8x1024": functools.partial(lora, 8, 1024),
        "lora r16 checkpointed": functools.partial(wide_lora, is_checkpointed=True),
        "lora r64": functools.partial(wide_lora, rank=64, p=0.1),
        "lora r16, p 0": functools.partial(wide_lora, p=0.0),
        "lora r128, no autocast": functools.partial(wide_lora, rank=128, autocast=False),
        "lora r16 1x512": functools.partial(wide_lora, batch=1, length=512),
        "roberta lora r64 fp32": functools.partial(roberta_lora, 32, 256, rank=64),
    },
    "Fine-tuning": {
        "qlora, bf16 adapters": functools.partial(fine_tuning, _quantise),
        "lora, bf16 adapters": fine_tuning,
        "lora with Liger": functools.partial(fine_tuning, _apply_liger, has_bf16_adapters=False),
    },
    "SDPA": {
        "bert 64x512": lambda: bert(64, 512)._replace(avoids_cudnn=True),
        "t5 96x512, row-major bias": lambda: t5_with_row_major_bias(96, 512)._replace(avoids_cudnn=True),
        "gpt, sdpa 64x512": lambda: small_gpt(Sdpa, 64, 512)._replace(avoids_cudnn=True),
    },
    "Attention": {
        "bert 32x512, eager attention": functools.partial(bert, 32, 512, attention="eager"),
        "mpnet 64x384": functools.partial(mpnet, 64, 384),
        "deberta 16x512": functools.partial(deberta, 16, 512),
        "gpt, written out 32x512": functools.partial(small_gpt, WrittenOut, 32, 512),
        "mpnet 32x80": functools.partial(mpnet, 32, 80),
    },
    "Blocks": {
        "encoder 128x256": functools.partial(encoder, 128, 256),
        "gpt2 16x1024": functools.partial(gpt2, 16, 1024),
        "gpt2 4x512": functools.partial(gpt2, 4, 512),
        "bert 32x512": functools.partial(bert, 32, 512),
        "bert 32x128": functools.partial(bert, 32, 128),
        "t5 32x512": functools.partial(t5, 32, 512),
    },
    "Vision": {
        "vit 128": functools.partial(vit, 128),
        "convnext 128": functools.partial(vision, "convnext_tiny", 128, rate=0.1),
        "swin 128": functools.partial(vision, "swin_tiny_patch4_window7_224", 128, rate=0.2),
        "deit3-large 128, 0.4 throughout, skipping": deit3_large,
    },
}
WORKLOADS = {name: make for group in GROUPS.values() for name, make in group.items()}
LIBRARIES = {"qlora, bf16 adapters": "bitsandbytes", "lora with Liger": "liger_kernel"}  # without which one is left out
