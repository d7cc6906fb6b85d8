"""A checkpoint's recomputation saves what its forward saved, whatever has come or gone in between."""

import contextlib

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gems_dropout
from fusing import seeded, sites, stock
from helpers import leaf


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Dropout(), nn.Linear(200, 200), nn.Linear(200, 8))

    def forward(self, x):
        return self.mlp(self.norm(self.dropout(self.dense(x)) + x * x))


def adapted():
    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_dropout=0.5, target_modules=["dense"]), Block())


def hook_on(name):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda *_: None)


VISITORS = {
    **{name: (Block, hook_on(name)) for name in ("dense", "dropout", "norm", "mlp.3")},
    **{name: (adapted, hook_on(f"dense.{name}")) for name in ("base_layer", "lora_A.default", "lora_B.default")},
    "global hook": (adapted, lambda model: nn.modules.module.register_module_forward_hook(lambda *_: None)),
    "function mode": (adapted, lambda model: torch.overrides.BaseTorchFunctionMode()),
    "flop counter": (adapted, lambda model: FlopCounterMode(display=False)),
    "dispatch mode": (Block, lambda model: torch.utils._python_dispatch.BaseTorchDispatchMode()),
}


def gradients(model, in_forward, in_backward, wrap=checkpoint, backend=stock):
    x = leaf(6, 8)
    torch.manual_seed(0)
    with backend():
        with in_forward(model):
            loss = wrap(lambda x: model(model(x)), x, use_reentrant=False).sin().sum()
        with in_backward(model):
            for _ in range(2):
                loss.backward(retain_graph=True)
    return [x.grad, *[each.grad for each in model.parameters() if each.requires_grad]]


def unchecked(function, x, use_reentrant):
    return function(x)


def nobody(model):
    return contextlib.nullcontext()


@pytest.mark.parametrize("name", VISITORS)
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_hook_or_a_mode_in_one_pass_alone(name, when):
    (make, visitor), is_dispatched = VISITORS[name], name in ("flop counter", "dispatch mode")
    visitors = (visitor, nobody) if when == "forward" else (nobody, visitor)
    # Under such a mode no kernel runs, and on a CPU the backend would then recompute with other masks.
    backend = contextlib.nullcontext if is_dispatched and when == "forward" else stock
    expected = gradients(seeded(make), visitors[0], nobody, unchecked, backend)
    fused = gems_dropout.fuse(seeded(make))
    torch.testing.assert_close(gradients(fused, *visitors, backend=backend), expected, rtol=1e-4, atol=1e-4)
    assert when == "forward" or not any(site.unfused_calls for site in sites(fused).values())


def test_a_model_that_is_fused_between_the_passes():
    def fusing(model):
        return contextlib.nullcontext(gems_dropout.fuse(model))

    expected = gradients(seeded(adapted), nobody, nobody)
    torch.testing.assert_close(gradients(seeded(adapted), nobody, fusing), expected, rtol=1e-4, atol=1e-4)
