"""peft's LoRA layer."""

import copy
import io

import peft
import pytest
import torch
from torch import nn
from transformers import pytorch_utils

import gems_dropout
from adapters import INPUTS, LAYER, OUTPUTS, assert_accurate, config, layer, lora
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import DEVICE, assert_same, leaf, rng_state, values


def Conv1D(inputs, outputs):
    return pytorch_utils.Conv1D(outputs, inputs)


class Noisy(nn.Linear):
    def forward(self, input):
        return super().forward(nn.functional.dropout(input, 0.1))


class Transposing(nn.Linear):
    def forward(self, input):
        return super().forward(input).mT.contiguous().mT


class Fp8(nn.Linear):
    def forward(self, input):
        return nn.functional.linear(input, self.weight.to(torch.float8_e4m3fn).to(input.dtype), self.bias)


@pytest.mark.parametrize("base", [Conv1D, Noisy, Transposing, Fp8])
@pytest.mark.parametrize(("precision", "rank"), [("fp32 over bf16", 8), ("fp32 over bf16 under autocast", 136)])
def test_a_wrapped_base_is_called_at_any_rank(base, precision, rank):
    assert_accurate(lora(base, precision, r=rank), precision)


@pytest.mark.parametrize(
    "settings",
    [{"use_rslora": True}, {"lora_bias": True, "r": 136}, {"rank_pattern": {"0": 3}, "alpha_pattern": {"0": 7}}],
    ids=str,
)
def test_pefts_options_count(settings):
    assert_accurate(lora(**settings), "fp32")


def qlora(bits, dtype, **settings):
    import bitsandbytes

    torch.manual_seed(1)
    if bits == 4:
        base = bitsandbytes.nn.Linear4bit(128, 64, compute_dtype=torch.bfloat16, quant_type="nf4")
    else:
        base = bitsandbytes.nn.Linear8bitLt(128, 64, has_fp16_weights=False)
    model = nn.Sequential(base.to(DEVICE))
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = bits == 4, bits == 8
    model = peft.get_peft_model(model, config(init_lora_weights=False, **settings)).train()
    assert type(layer(model)).__module__ == "peft.tuners.lora.bnb"
    return model, values(3, 9, 128, dtype=dtype)


@pytest.mark.interpreter
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("settings", [{"r": 8}, {"r": 256}, {"lora_dropout": 0}, {"lora_bias": True}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.bfloat16, None), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)]
)
def test_qlora_gives_pefts_results(monkeypatch, bits, settings, dtype, autocast):
    # peft asks whether a GPU's autocast is on, and here the CPU's stands in for that.
    is_on = torch.is_autocast_enabled
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind="cpu": is_on(kind))
    (model, input), (fused, _) = qlora(bits, dtype, **settings), qlora(bits, dtype, **settings)
    gems_dropout.fuse(fused, even_at_zero=True)
    ours, theirs = (step(each, input, autocast=autocast, backend=stock) for each in (fused, model))
    assert ours.offset == theirs.offset and ours.gradients.keys() == theirs.gradients.keys()
    for mine, other in zip(*[[*each.outputs, *each.gradients.values()] for each in (ours, theirs)], strict=True):
        assert mine.dtype == other.dtype and (mine - other).norm() < 0.01 * other.norm()
    assert patterns_run(fused) == {"dropout, linear"}
    assert ".clone()" not in gems_dropout.fused_code(fused) or "lora_bias" in settings


class Cloning(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 16, bias=False)
        self.dropout, self.between = nn.Dropout(0.3), between

    def forward(self, input):
        base = input.sin()
        clone = base.clone()
        others = self.between(base, clone)
        return clone + self.up(self.down(self.dropout(input))) * 2, others


@pytest.mark.parametrize(
    ("between", "is_cloned"),
    [
        (lambda base, clone: base.cos(), False),
        (lambda base, clone: base.add_(1), True),
        (lambda base, clone: clone, True),
    ],
    ids=["the base is read", "the base is written", "the clone is returned"],
)
def test_a_clone_of_the_bases_result_is_left_out_if_nothing_could_tell(between, is_cloned):
    model, input = seeded(Cloning, between), values(3, 9, 16)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    assert_close_to(step(fused, input), step(model, input, backend=stock))
    assert patterns_run(fused) == {"dropout, linear"} and (".clone()" in gems_dropout.fused_code(fused)) == is_cloned
    assert "(lora, " in gems_dropout.fused_code(fused)


@pytest.mark.interpreter
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_qlora_finishes_as_peft_does_if_the_base_turns_the_dropout_off(monkeypatch, autocast):
    is_on = torch.is_autocast_enabled
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind="cpu": is_on(kind))
    (model, input), (fused, _) = qlora(4, torch.bfloat16), qlora(4, torch.bfloat16)
    for each in (model, gems_dropout.fuse(fused)):
        dropout = layer(each).lora_dropout.default
        layer(each).base_layer.register_forward_hook(lambda *_, dropout=dropout: setattr(dropout, "p", 0.0))
    assert_same(*[step(each, input, autocast=autocast).outputs for each in (fused, model)])


def set_p_to_0(model):
    layer(model).lora_dropout.default.p = 0
    return model


AT_ZERO = {
    "no dropout": lambda: lora(lora_dropout=0),
    "p set to 0": lambda: set_p_to_0(lora()),
    "the dropout in eval": lambda: (model := lora(), layer(model).lora_dropout.eval())[0],
}


@pytest.mark.parametrize("make", AT_ZERO.values(), ids=AT_ZERO)
def test_a_layer_that_drops_nothing_keeps_pefts_bits_and_names_the_option(launches, make):
    fused = gems_dropout.fuse(make())
    ours, theirs = (step(each, values(9, INPUTS)) for each in (fused, make()))
    assert_same([*ours.outputs, *ours.gradients.values()], [*theirs.outputs, *theirs.gradients.values()])
    assert "even_at_zero=True" in sites(fused)[LAYER].reason and not launches


@pytest.mark.parametrize("make", AT_ZERO.values(), ids=AT_ZERO)
def test_even_at_zero_fuses_it_in_training_only(launches, make):
    fused, before = assert_faithful(make(), values(9, INPUTS), even_at_zero=True), rng_state()
    fused(values(9, INPUTS))
    assert patterns_run(fused) and torch.equal(rng_state(), before)
    launches.clear()
    assert_same(*[each.eval()(values(9, INPUTS)) for each in (fused, make())])
    assert not launches


def test_even_at_zero_stays_with_a_copy_and_goes_with_the_next_fuse():
    model, file = gems_dropout.fuse(lora(lora_dropout=0), even_at_zero=True), io.BytesIO()
    torch.save(model, file)
    for each in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        each(values(9, INPUTS))
        assert patterns_run(each)
    assert sites(gems_dropout.fuse(model))[LAYER].pattern is None


def test_at_zero_a_layer_with_nothing_to_fold_in_runs_pefts_code():
    fused = assert_faithful(lora(lora_dropout=0, lora_bias=True), values(9, INPUTS), even_at_zero=True)
    assert "nothing was dropped" in sites(fused)[LAYER].reason


def test_a_bad_option_is_named_and_changes_nothing():
    with pytest.raises(TypeError, match=r"^even_at_zero must be True or False"):
        gems_dropout.fuse(model := lora(), even_at_zero="no")
    assert sites(model)[LAYER].pattern is None


@pytest.mark.parametrize("p", [0.2, 0])
@pytest.mark.parametrize("base", [nn.Linear, Fp8])
@pytest.mark.parametrize("rows", [(0,), (2, 0), (1,), ()], ids=str)
def test_an_expert_may_get_no_token_or_one(rows, base, p):
    fused = assert_faithful(lora(base, lora_dropout=p), values(*rows, INPUTS), even_at_zero=True)
    assert sites(fused)[LAYER].fused_calls == (0 not in rows)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: setattr(layer(model).lora_B.default, "weight", nn.Parameter(values(OUTPUTS, 5))),
        lambda model: setattr(layer(model).lora_B.default, "weight", nn.Parameter(values(OUTPUTS - 1, 8))),
        lambda model: layer(model).lora_B.default.half(),
        lambda model: layer(model).base_layer.half(),
    ],
)
def test_linears_that_do_not_go_together_raise_pefts_error(spoil):
    errors = []
    for model in (gems_dropout.fuse(lora()), lora()):
        spoil(model)
        with pytest.raises(RuntimeError) as raised:
            model(values(9, INPUTS))
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_a_bases_bias_that_broadcasts_is_left_out_of_the_kernel():
    model = lora()
    layer(model).base_layer.bias = nn.Parameter(values(1))
    assert patterns_run(assert_faithful(model, values(9, INPUTS)))


@pytest.mark.parametrize("base", [nn.Linear, Conv1D])
@pytest.mark.parametrize("shape", [(INPUTS,), (5, INPUTS), (3, 5, INPUTS)])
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
        assert_close_to(*[step(each, values(9, INPUTS), backend=stock) for each in (fused, model)])
        assert sites(fused)[LAYER].fused_calls == (p > 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x.transpose(0, 1)),
        lambda model, x: model(x.detach()),
        lambda model, x: model(x[0, 0]),
        lambda model, x: model(x).mul_(x[..., :OUTPUTS]),
        lambda model, x: torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square(),
    ],
    ids=["transposed", "no gradient", "a vector", "changed in place", "second derivative"],
)
def test_ways_to_call_it(call):
    assert patterns_run(assert_faithful(lora(), values(3, 5, INPUTS), call=call))


def add_adapter(model, active, **settings):
    torch.manual_seed(0)
    model.add_adapter("second", config(init_lora_weights=False, **settings))
    model.base_model.set_adapter(active)


def doubled(module):
    module.register_forward_hook(lambda module, arguments, output: 2 * output)


CHANGES = {
    "scaling": (lambda model: layer(model).scale_layer(0.25), True),
    "a tensor as scaling": (lambda model: layer(model).scaling.update(default=values(OUTPUTS)), True),
    "another adapter": (lambda model: add_adapter(model, "second", r=3, lora_bias=True), True),
    "trained base": (lambda model: model.requires_grad_(), True),
    "hooked base": (lambda model: doubled(layer(model).base_layer), True),
    "hooked B": (lambda model: doubled(layer(model).lora_B.default), False),
    "hooked A": (lambda model: doubled(layer(model).lora_A.default), False),
    "no dropout": (lambda model: add_adapter(model, "second", lora_dropout=0), False),
    "a high rank": (lambda model: add_adapter(model, "second", r=130), True),
    "a high rank over a hooked base": (
        lambda model: (add_adapter(model, "second", r=130), doubled(layer(model).base_layer)),
        True,
    ),
    "hot-swapped weights": (lambda model: layer(model).lora_A.default.weight.data.mul_(3), True),
    "two adapters": (lambda model: add_adapter(model, ["default", "second"]), True),
    "dora": (lambda model: add_adapter(model, "second", use_dora=True), False),
    "merged": (lambda model: model.merge_adapter(), False),
    "disabled": (lambda model: model.disable_adapter_layers(), False),
    "another cast": (lambda model: setattr(layer(model), "_cast_input_dtype", lambda x, dtype: 2 * x), True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_fuse_is_honoured(change):
    model, (apply, stays_fused) = lora(), CHANGES[change]
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for each in (fused, model):
        apply(each)
    ours, theirs = (step(each, values(9, INPUTS), backend=stock) for each in (fused, model))
    assert_close_to(ours, theirs)
    site = sites(fused)[LAYER]
    assert (site.fused_calls, bool(site.reason)) == (stays_fused, not stays_fused)
    if not stays_fused:
        assert_same(ours.outputs, theirs.outputs)


def test_without_pefts_cast_the_mask_is_that_of_the_input():
    model = lora(None, "fp32 over bf16")
    layer(model).cast_input_dtype_enabled = False
    input = values(50, INPUTS, dtype=torch.bfloat16)
    assert patterns_run(assert_faithful(model, input, against_fp64=True, autocast=torch.bfloat16))


@pytest.mark.parametrize("rank", [8, 136])
def test_a_layer_with_a_forward_of_its_own_is_fused_like_any_other(rank):
    class Quantised(peft.tuners.lora.Linear):
        def forward(self, x):
            result = self.base_layer(x).clone()
            for name in self.active_adapters:
                down, up = self.lora_A[name], self.lora_B[name]
                dropout = self.lora_dropout[name]
                result = result + up(down(dropout(x))) * self.scaling[name]
            return result

    model = lora(None, "fp32 over bf16", r=rank)
    layer(model).__class__ = Quantised
    input = values(50, INPUTS, dtype=torch.bfloat16)
    assert patterns_run(assert_faithful(model, input, against_fp64=True, autocast=torch.bfloat16))


def test_adapter_names_give_pefts_result():
    assert_faithful(lora(), values(2, INPUTS), call=lambda m, x: layer(m)(x, adapter_names=["default", "__base__"]))


@pytest.mark.parametrize("method", ["forward", "_cast_input_dtype"])
def test_a_method_of_pefts_that_is_replaced_later_is_called(monkeypatch, method):
    model, original = lora(), getattr(peft.tuners.lora.Linear, method)
    fused = assert_faithful(model, values(9, INPUTS))
    monkeypatch.setattr(peft.tuners.lora.Linear, method, lambda self, x, *rest: original(self, 2 * x, *rest))
    assert_close_to(*[step(each, values(9, INPUTS), backend=stock) for each in (fused, model)])


def test_merge_and_unload_gives_a_plain_model():
    merged = [each.merge_and_unload().eval()(values(9, INPUTS)) for each in (gems_dropout.fuse(lora()), lora())]
    assert_same(*merged)


@pytest.mark.parametrize(("has_tensor_cores", "biases", "words"), [(False, 3, "below sm_80"), (True, 1, "shapes")])
def test_a_narrow_head_that_no_kernel_suits_runs_as_it_is_written(set_chip, has_tensor_cores, biases, words):
    set_chip(has_tensor_cores=has_tensor_cores)
    model = seeded(lambda: nn.Sequential(nn.Dropout(), nn.Linear(8, 3)))
    model[1].bias = nn.Parameter(values(biases))
    assert words in sites(assert_faithful(model, values(4, 8)))[""].reason
