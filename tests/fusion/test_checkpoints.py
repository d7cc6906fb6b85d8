"""A checkpoint recomputes as its forward ran, whatever has come or gone in between."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from adapters import INPUTS, layer, lora
from fusing import seeded, sites, stock
from gems_dropout.runtime.private.torch_private import dispatch_mode
from helpers import leaf


def mlp():
    return seeded(
        lambda: nn.Sequential(nn.Dropout(0.2), nn.Linear(INPUTS, 8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8))
    )


def gradients(model, *, in_forward=contextlib.nullcontext, in_backward=contextlib.nullcontext):
    torch.manual_seed(0)
    leaves = [leaf(4, INPUTS), *[each for each in model.parameters() if each.requires_grad]]
    with stock():
        with in_forward():
            loss = checkpoint(lambda x: model(x).sin(), leaves[0], use_reentrant=False).sum()
        with in_backward():
            return [torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2)]


def hook_on(module):
    return lambda: module.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("when", ["in_forward", "in_backward"])
@pytest.mark.parametrize("what", ["a hook", "a hook on a LoRA's base", "a global hook", "a function mode"])
def test_something_that_is_there_in_one_pass_alone(what, when):
    make = lora if "LoRA" in what else mlp
    fused = gems_dropout.fuse(make())
    context = {
        "a hook": lambda: hook_on(fused[1])(),
        "a hook on a LoRA's base": lambda: hook_on(layer(fused).base_layer)(),
        "a global hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
        "a function mode": torch.overrides.BaseTorchFunctionMode,
    }[what]
    torch.testing.assert_close(gradients(fused, **{when: context}), gradients(make()))
    assert any(site.fused_calls for site in sites(fused).values()) == (when == "in_backward" or make is lora)


def test_a_dispatch_mode_around_backward_alone():
    found = gradients(
        gems_dropout.fuse(mlp()), in_backward=lambda: dispatch_mode(lambda op, *given, **named: op(*given, **named))
    )
    torch.testing.assert_close(found, gradients(mlp()))


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_fusing_or_unfusing_between_the_passes(is_fused_first):
    model = gems_dropout.fuse(mlp()) if is_fused_first else mlp()
    change = lambda: contextlib.nullcontext((gems_dropout.unfuse if is_fused_first else gems_dropout.fuse)(model))  # noqa: E731
    torch.testing.assert_close(gradients(model, in_backward=change), gradients(mlp()))
    assert ("has not been called" in sites(model)[""].reason) == is_fused_first


def test_a_recomputation_that_ends_early_is_not_counted_as_unfused():
    fused = gems_dropout.fuse(mlp())
    checkpoint(fused, leaf(4, INPUTS), use_reentrant=False).sum().backward()
    assert sites(fused)[""].fused_calls and not sites(fused)[""].unfused_calls


def test_side_effects_come_again_as_far_as_the_recomputation_goes():
    class Counts(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    fused = gems_dropout.fuse(Counts(*mlp()))
    checkpoint(fused, leaf(4, INPUTS), use_reentrant=False).sum().backward()
    assert fused.calls == 2 and "within a checkpoint" in sites(fused)[""].reason
