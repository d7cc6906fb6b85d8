"""A graph's kernels are compiled together when it is captured, and after the second length no length needs another."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import gems_dropout
from adapters import INPUTS, lora
from families import family
from fusing import patterns_run, seeded, without_cudnn
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.compiling import driver_parameters
from gems_dropout.runtime.replayers.loaded_plan import LoadedPlan
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from helpers import DEVICE, assert_same, rng_state, values

LENGTHS = (77, 90, 64, 33, 100, 96, 18, 7, 72)
WIDE = {"hidden_size": 64, "max_position_embeddings": 128}


class Compiler:
    """Notes which kernels would be compiled, and when."""

    def __init__(self, load):
        self.batches, self.late, self._known, self._load = [], [], set(), load

    def _new(self, launches):
        named = {driver_parameters(each).variant: each.kernel.fn.__name__ for each in launches}
        new = [name for variant, name in named.items() if variant not in self._known]
        self._known |= named.keys()
        return new

    def compile_ahead(self, launches, device):
        self.batches += filter(None, [self._new(launches)])

    def load(self, launch, device, upcoming):
        self.late += self._new([launch])
        return self._load(launch, device, ())


@pytest.fixture
def compiling(monkeypatch, set_chip):
    """The plans are a GPU's. The interpreter would take minutes over those, and so runs none."""
    set_chip(interpreted=False)
    monkeypatch.setattr(selfcheck, "revision_of", lambda kind, may_probe: Revision.BLOCK_PER_VISIT)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(LoadedPlan, "start", lambda *launch: None)
    compiler = Compiler(target.load)
    for name in ("load", "compile_ahead"):
        monkeypatch.setattr(target, name, getattr(compiler, name))
    return compiler


def encode(model, length, batch=8):
    tokens = torch.full((batch, length), 3, device=DEVICE)
    return model(tokens, attention_mask=(torch.arange(length, device=DEVICE) < length - 2).expand(batch, -1))[0]


def t5():
    sizes = {"d_model": 256, "d_kv": 32, "d_ff": 256, "num_heads": 2, "num_layers": 2, "vocab_size": 9}
    return seeded(transformers.T5EncoderModel, transformers.T5Config(**sizes))


JOBS = {
    "mpnet": (lambda: family("mpnet", **WIDE), encode),
    "deberta": (lambda: family("deberta-v2", **WIDE), encode),
    "bert": (lambda: family("bert", "sdpa", **WIDE), encode),
    "t5": (t5, encode),
    "lora": (lora, lambda model, length: model(values(8, length, INPUTS))),
}


def train(model, forward, length):
    with torch.autocast(DEVICE.type, torch.bfloat16), without_cudnn():
        output = forward(model, length)
    output.backward(torch.ones_like(output))


@pytest.mark.parametrize("job", JOBS)
def test_no_length_after_the_second_needs_a_new_kernel(job, compiling):
    make, forward = JOBS[job]
    model = gems_dropout.fuse(make())
    for length in LENGTHS[:2]:
        train(model, forward, length)
    first = [*compiling.batches]
    assert any("backward" in name or "keys" in name for name in first[0]) and not compiling.late
    for length in LENGTHS[2:]:
        train(model, forward, length)
    assert compiling.batches == first and not compiling.late and patterns_run(model)


def test_looking_ahead_draws_nothing_and_shows_a_checkpoint_nothing(monkeypatch):
    def results():
        model, found = gems_dropout.fuse(family("mpnet")), []
        for length in (3, 4):
            checkpoint(encode, model, length, 1, use_reentrant=False).square().sum().backward()
            found += [rng_state(), *[each.grad.clone() for each in model.encoder.parameters()]]
        return found

    monkeypatch.setattr(target, "compile_ahead", lambda launches, device: None)
    expected, foreseen = results(), []
    monkeypatch.setattr(target, "compile_ahead", lambda launches, device: foreseen.extend(launches))
    assert_same(results(), expected)
    assert foreseen
