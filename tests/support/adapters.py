"""Small models with one of peft's LoRA layers."""

import warnings
from typing import NamedTuple

import peft
import torch
from torch import nn

from fusing import assert_faithful, patterns_run, seeded
from helpers import values

LAYER = "base_model.model.0"
INPUTS, OUTPUTS = 72, 40


class Precision(NamedTuple):
    base: torch.dtype
    adapter: torch.dtype
    autocast: torch.dtype | None = None


PRECISIONS = {
    "fp32": Precision(torch.float32, torch.float32),
    "fp64": Precision(torch.float64, torch.float64),
    "bf16": Precision(torch.bfloat16, torch.bfloat16),
    "fp32 over bf16": Precision(torch.bfloat16, torch.float32),
    "fp32 over fp16": Precision(torch.float16, torch.float32),
    "bf16 over fp32": Precision(torch.float32, torch.bfloat16),
    "fp32 over bf16 under autocast": Precision(torch.bfloat16, torch.float32, torch.bfloat16),
    "fp32 under autocast": Precision(torch.float32, torch.float32, torch.float16),
}


def config(**settings):
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "lora_dropout": 0.2, "target_modules": ["0"]} | settings)


def lora(base=None, precision="fp32", **settings):
    """`base(inputs, outputs)` makes the layer that is adapted."""
    dtypes = PRECISIONS[precision]

    def make():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            model = peft.get_peft_model(nn.Sequential((base or nn.Linear)(INPUTS, OUTPUTS)), config(**settings))
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(dtypes.adapter if "lora_" in name else dtypes.base)
        return model

    return seeded(make)


def layer(model):
    return model.get_submodule(LAYER)


def assert_accurate(model, precision, rows=(3, 50), **options):
    """It ran fused, with at most twice stock's error in the output and in each gradient."""
    dtypes = PRECISIONS[precision]
    input = values(*rows, INPUTS, dtype=dtypes.base)
    fused = assert_faithful(model, input, against_fp64=True, autocast=dtypes.autocast, **options)
    assert patterns_run(fused) == {"dropout, linear"}
