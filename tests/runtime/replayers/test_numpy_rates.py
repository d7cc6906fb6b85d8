"""A rate from `np.linspace` does what the same float does, through every way in."""

import numpy as np
import pytest
import torch

import gems_dropout
from adapters import INPUTS, lora
from fusing import patterns_run, seeded
from gems_dropout import functional, nn, ops
from helpers import assert_same, values
from stochastic_depth import WIDTH, Residual

RATE = np.linspace(0, 0.3, 4)[2]


def fused(model, input):
    output = gems_dropout.fuse(model)(input)
    assert patterns_run(model)
    return output


WAYS = {
    "the backend": lambda p: torch.nn.functional.dropout(values(64), p),
    "a launcher": lambda p: ops.dropout(values(64), p),
    "a launcher in place": lambda p: ops.alpha_dropout_(values(64), p, True),
    "a function": lambda p: functional.fused_dropout(values(8, 8), p, activation="relu"),
    "a module": lambda p: nn.DropPath(p)(values(8, 8)),
    "fuse": lambda p: fused(seeded(torch.nn.TransformerEncoderLayer, 8, 2, 16, p), values(3, 2, 8)),
    "fused LoRA": lambda p: fused(lora(lora_dropout=p), values(3, INPUTS)),
    "fused stochastic depth": lambda p: fused(seeded(Residual, p=p), values(8, WIDTH)),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_runs_the_same_kernels_with_the_same_results(way, backend, launches):
    def outcome(p):
        torch.manual_seed(1)
        launches.clear()
        return WAYS[way](p), sorted(launches)

    outcome(float(RATE))  # The self-check launches too.
    assert_same(outcome(RATE), outcome(float(RATE)))
    assert launches


@pytest.mark.once
def test_our_modules_compile_whole(compiler):
    model = torch.nn.Sequential(nn.Dropout(RATE), nn.DropPath(RATE), nn.FusedDropoutBias(RATE, activation="relu"))
    assert (compiler(model, backend="aot_eager", fullgraph=True)(values(64, 8).abs()) == 0).any()
