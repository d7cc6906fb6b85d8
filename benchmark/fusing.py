"""What `fuse` costs the host: to mark a model, to capture its blocks, and in each call of one."""

import copy
import functools
import time
import timeit
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import sdpa_kernel

import gems_dropout
from benchmark import timing
from benchmark.contenders import WITHOUT_CUDNN
from gems_dropout.fusion.capture import tracing

SIZES = 200
CAPTURING_TARGET_US = 15e6

Calls = tuple[nn.Module, Iterator[torch.Tensor]]


def _lora_llama() -> Calls:
    import peft
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
    base = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=32, use_cache=True, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))
    return model, (torch.randint(99, (1, 32 + step)) for step in range(SIZES))


def _vit() -> Calls:
    import timm

    settings = {"depth": 24, "drop_path_rate": 0.3, "dynamic_img_size": True}
    model = timm.create_model("vit_tiny_patch16_224", **settings)
    return model, (torch.randn(2, 3, 32, 32 + 16 * step) for step in range(SIZES))


def _swin() -> Calls:
    """Its images have one size, so the batch changes."""
    import timm

    model = timm.create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.2)
    return model, (torch.randn(2 + step, 3, 224, 224) for step in range(SIZES))


CAPTURED = {"a LoRA Llama of 32 layers with a KV cache": _lora_llama, "a ViT with 24 drop rates": _vit, "Swin": _swin}


def capturing_us(make: Callable[[], Calls], sizes: int = SIZES) -> float:
    """In all, over that many sizes of input."""
    spent, trace = [], tracing.trace

    def timed(*arguments: object, **keywords: object) -> object:
        started = time.perf_counter()
        graph = trace(*arguments, **keywords)
        spent.append(time.perf_counter() - started)
        return graph

    with torch.device(gems_dropout.device):
        model, inputs = make()
        inputs = [each for each, _ in zip(inputs, range(sizes), strict=False)]
    gems_dropout.fuse(model.train())
    with (
        mock.patch.object(tracing, "trace", timed),
        torch.autocast(gems_dropout.device, torch.bfloat16),
        sdpa_kernel(WITHOUT_CUDNN),  # cuDNN would plan anew for each size.
    ):
        for input in inputs:
            model(input)
    return sum(spent) * 1e6


def _block_us() -> dict[str, float]:
    block = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=gems_dropout.device)
    input = torch.randn(2, 16, 64, device=gems_dropout.device, requires_grad=True)
    calls = {
        "unfused": functools.partial(block, input),
        "fused": functools.partial(gems_dropout.fuse(copy.deepcopy(block)), input),
    }
    calls["fused"]()
    samplers = {
        name: functools.partial(timing.wall_time, lambda call=call: call, timing.HOST_CALLS)
        for name, call in calls.items()
    }
    return timing.in_turns(samplers, timing.HOST_TURNS)


def costs() -> list[tuple[str, float | None, float]]:
    """Each with its target, in microseconds."""
    block = _block_us()
    model = nn.Sequential(*[nn.TransformerEncoderLayer(8, 2, 16) for _ in range(1000)])
    copying = timeit.timeit(lambda: copy.deepcopy(model), number=1) * 1e6
    fusing = timeit.timeit(lambda: str(gems_dropout.fusion_report(gems_dropout.fuse(model))), number=1) * 1e6
    return [
        ("The forward of a small encoder layer", None, block["unfused"]),
        ("The same, fused", block["unfused"], block["fused"]),
        ("Copying 1,000 encoder layers", None, copying),
        ("Fusing and reporting them", copying, fusing),
        *[
            (f"Capturing {name}, over {SIZES} sizes", CAPTURING_TARGET_US, capturing_us(make))
            for name, make in CAPTURED.items()
        ],
    ]
