"""peft's LoRA layer."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import gems_dropout
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import assert_same, leaf, saved_by, values

LAYER = "base_model.model.0"


def config(**settings):
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "lora_dropout": 0.2, "target_modules": ["0"]} | settings)


def lora(base=nn.Linear, dtype=torch.float32, *, adapter_dtype=torch.float32, **settings):
    def make():
        model = peft.get_peft_model(nn.Sequential(base(72, 72)).to(dtype), config(**settings))
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.to(adapter_dtype if "lora_" in name else dtype)
        return model

    return seeded(make)


class Noisy(nn.Linear):
    def forward(self, input):
        return super().forward(nn.functional.dropout(input, 0.1))


SETTINGS = {
    "fp32": (torch.float32, torch.float32, None),
    "fp64": (torch.float64, torch.float64, None),
    "bf16": (torch.bfloat16, torch.bfloat16, None),
    "fp32 adapters": (torch.bfloat16, torch.float32, None),
    "fp32 adapters under autocast": (torch.bfloat16, torch.float32, torch.bfloat16),
    "fp32 under autocast": (torch.float32, torch.float32, torch.float16),
}


@pytest.mark.once
@pytest.mark.parametrize("base", [nn.Linear, Conv1D, Noisy])
@pytest.mark.parametrize("setting", SETTINGS)
def test_error_is_at_most_twice_stocks(launches, base, setting):
    dtype, adapter_dtype, autocast = SETTINGS[setting]
    model = lora(base, dtype, adapter_dtype=adapter_dtype)
    fused = assert_faithful(model, values(3, 50, 72, dtype=dtype), against_fp64=True, autocast=autocast)
    assert patterns_run(fused) == {"dropout, linear"}
    assert {"dropout_linear_kernel", "dropout_linear_backward_kernel"} <= set(launches)


def test_only_the_input_itself_is_saved(monkeypatch):
    monkeypatch.setattr("gems_dropout.fusion.saved_inputs.MAX_BYTES_ALWAYS_COPIED", 0)
    model, input = gems_dropout.fuse(lora(dtype=torch.bfloat16)), leaf(50, 72, dtype=torch.bfloat16) + 1
    with torch.autocast(input.device.type, torch.bfloat16):
        model(input).sum().backward()
        saved = saved_by(lambda: model(input))
    assert [each.data_ptr() for each in saved if each.shape == input.shape] == [input.data_ptr()]


@pytest.mark.parametrize("base", [nn.Linear, Conv1D])
@pytest.mark.parametrize("shape", [(72,), (5, 72), (3, 5, 72)])
def test_the_result_is_no_view(base, shape):
    model = gems_dropout.fuse(lora(base))
    assert model(leaf(*shape))._base is None and patterns_run(model)


def test_what_the_bases_hook_changes_counts_in_the_same_call():
    def hooked(model, p):
        dropout = layer(model).lora_dropout.default
        layer(model).base_layer.register_forward_hook(lambda *_: setattr(dropout, "p", p))
        return model

    for p in (0.7, 0.0):
        fused, model = hooked(gems_dropout.fuse(lora()), p), hooked(lora(), p)
        assert_close_to(*[step(each, values(9, 72), backend=stock) for each in (fused, model)])
        assert sites(fused)[LAYER].fused_calls == (p > 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x.transpose(0, 1)),
        lambda model, x: model(x.detach()),
        lambda model, x: model(x[0, 0]),
        lambda model, x: model(x).mul_(x),
        lambda model, x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square(),
    ],
    ids=["transposed", "no gradient", "a vector", "changed in place", "second derivative"],
)
def test_ways_to_call_it(call):
    assert patterns_run(assert_faithful(lora(), values(3, 5, 72), call=call))


def add_adapter(model, active, **settings):
    torch.manual_seed(0)
    model.add_adapter("second", config(init_lora_weights=False, **settings))
    model.base_model.set_adapter(active)


def layer(model):
    return model.get_submodule(LAYER)


def doubled(module):
    module.register_forward_hook(lambda module, arguments, output: 2 * output)


CHANGES = {
    "scaling": (lambda model: layer(model).scale_layer(0.25), True),
    "a tensor as scaling": (lambda model: layer(model).scaling.update(default=values(72)), True),
    "another adapter": (lambda model: add_adapter(model, "second", r=3, lora_bias=True), True),
    "trained base": (lambda model: model.requires_grad_(), True),
    "hooked base": (lambda model: doubled(layer(model).base_layer), True),
    "hooked B": (lambda model: doubled(layer(model).lora_B.default), True),
    "hooked A": (lambda model: doubled(layer(model).lora_A.default), False),
    "no dropout": (lambda model: add_adapter(model, "second", lora_dropout=0), False),
    "a high rank": (lambda model: add_adapter(model, "second", r=130), False),
    "a high rank over a hooked base": (
        lambda model: (add_adapter(model, "second", r=130), doubled(layer(model).base_layer)),
        False,
    ),
    "two adapters": (lambda model: add_adapter(model, ["default", "second"]), False),
    "dora": (lambda model: add_adapter(model, "second", use_dora=True), False),
    "merged": (lambda model: model.merge_adapter(), False),
    "disabled": (lambda model: model.disable_adapter_layers(), False),
    "another cast": (lambda model: setattr(layer(model), "_cast_input_dtype", lambda x, dtype: 2 * x), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_fuse_is_honoured(change):
    model, (apply, stays_fused) = lora(), CHANGES[change]
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for each in (fused, model):
        apply(each)
    ours, theirs = (step(each, values(9, 72), backend=stock) for each in (fused, model))
    assert_close_to(ours, theirs)
    site = sites(fused)[LAYER]
    assert (site.fused_calls, bool(site.reason)) == (stays_fused, not stays_fused)
    if not stays_fused:
        assert_same(ours.outputs, theirs.outputs)


def test_without_pefts_cast_the_mask_is_that_of_the_input():
    model = lora(dtype=torch.bfloat16)
    layer(model).cast_input_dtype_enabled = False
    input = values(50, 72, dtype=torch.bfloat16)
    assert patterns_run(assert_faithful(model, input, against_fp64=True, autocast=torch.bfloat16))


def test_adapter_names_go_to_peft():
    fused = assert_faithful(lora(), values(2, 72), call=lambda m, x: layer(m)(x, adapter_names=["default", "__base__"]))
    assert "more than its input" in sites(fused)[LAYER].reason


@pytest.mark.parametrize("method", ["forward", "_cast_input_dtype", "_check_forward_args"])
def test_other_code_than_the_adapter_knows_is_left_alone(monkeypatch, method):
    original = getattr(peft.tuners.lora.Linear, method)

    def changed(self, x, *rest):
        return original(self, 2 * x, *rest)

    monkeypatch.setattr(peft.tuners.lora.Linear, method, changed)
    site = sites(assert_faithful(lora(), values(9, 72)))[LAYER]
    assert site.pattern is None and f"peft's Linear.{method} is not the code" in site.reason


def test_a_layer_with_a_forward_of_its_own_is_read_like_any_other():
    class Quantised(peft.tuners.lora.Linear):
        def forward(self, x):
            result = self.base_layer(x).clone()
            for name in self.active_adapters:
                down, up = self.lora_A[name], self.lora_B[name]
                dropout = self.lora_dropout[name]
                result = result + up(down(dropout(x))) * self.scaling[name]
            return result

    model = lora(dtype=torch.bfloat16)
    layer(model).__class__ = Quantised
    input = values(50, 72, dtype=torch.bfloat16)
    assert patterns_run(assert_faithful(model, input, against_fp64=True, autocast=torch.bfloat16))


def test_merge_and_unload_gives_a_plain_model():
    merged = [each.merge_and_unload().eval()(values(9, 72)) for each in (gems_dropout.fuse(lora()), lora())]
    assert_same(*merged)
