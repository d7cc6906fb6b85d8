"""A function that a library has replaced is run, whenever that happened."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gems_dropout
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import output_of, values


class Block(nn.Module):
    def __init__(self, activation=torch.relu):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)
        self.activate, self.rms = activation, nn.RMSNorm(8)

    def forward(self, x):
        x = self.norm(self.dropout(self.dense(x)) + x)
        x = self.rms(self.dropout(x) + x)
        return self.dropout(self.activate(x))


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords) * 2)


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        *[(F, name) for name in ("linear", "layer_norm", "dropout", "relu")],
        *[(torch, name) for name in ("layer_norm", "rms_norm", "relu")],
        (torch.Tensor, "__add__"),
        (nn.LayerNorm, "__call__"),
    ],
)
def test_a_function_that_is_replaced_after_fuse(monkeypatch, holder, name):
    model = seeded(Block, nn.ReLU())
    fused = assert_faithful(model, values(4, 8))
    monkeypatch.setattr(holder, name, doubled(getattr(holder, name)), raising=False)
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (fused, model)])


@pytest.mark.once
def test_functions_that_were_replaced_before_our_import(tmp_path):
    (tmp_path / "job.py").write_text("""
import functools, torch, torch.nn.functional as F
calls, originals = [], {name: getattr(F, name) for name in ("linear", "layer_norm")}
def counted(function):
    return functools.wraps(function)(lambda *given: calls.append(function.__name__) or function(*given))
vars(F).update({name: counted(function) for name, function in originals.items()})
import gems_dropout
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)
    def forward(self, x):
        return self.norm(F.dropout(self.dense(x)) + x)
for _ in range(2):
    model = gems_dropout.fuse(Block().to(gems_dropout.device))
    model(torch.ones(4, 8, device=gems_dropout.device))
    (site,) = gems_dropout.fusion_report(model)
    print(calls, site.pattern, site.fused_calls)
    vars(F).update(originals)
""")
    calls = ["linear", "layer_norm"]
    assert output_of(tmp_path / "job.py") == f"{calls} dropout, residual 1\n{calls} dropout, residual, norm 1\n"


def test_a_childs_code_that_is_swapped_in_place():
    class Norm(nn.LayerNorm):
        def forward(self, input):
            return F.layer_norm(input, self.normalized_shape)

    def forward(self, input):
        return F.layer_norm(input, self.normalized_shape, eps=0.5)

    model = seeded(Block)
    model.norm = Norm(8)
    fused = assert_faithful(model, values(4, 8))
    Norm.forward.__code__ = forward.__code__
    assert_close_to(*[step(each, values(4, 8), backend=stock) for each in (fused, model)])
    assert sites(fused)[""].fused_calls == 2


class Holding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.settings = inner, {}

    def forward(self, input):
        return self.inner(input)


class Unpacking(Holding):
    def forward(self, input):
        return self.inner(input, **self.settings)


class Computing(Holding):
    @property
    def activation(self):
        return self.inner

    def forward(self, input):
        return self.activation(input)


ACTIVATIONS = {
    "held": (Holding(nn.SiLU()), True),
    "partial": (Holding(functools.partial(F.gelu, approximate="tanh")), True),
    "leaky": (nn.LeakyReLU(), True),
    "another slope": (nn.LeakyReLU(0.2), False),
    "unpacking": (Unpacking(F.relu), False),
    "a property": (Computing(F.relu), False),
    "unknown": (Holding(torch.sin), False),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_what_counts_as_an_activation(name):
    activation, is_known = ACTIVATIONS[name]
    fused = assert_faithful(seeded(Block, copy.deepcopy(activation)), values(4, 8))
    assert ("activation, dropout" in patterns_run(fused)) == is_known


def test_a_replaced_dropout_is_named(monkeypatch):
    monkeypatch.setattr(F, "dropout", doubled(F.dropout))
    assert "F.dropout, has been replaced" in sites(gems_dropout.fuse(Block()))[""].reason


class Marked(torch.Tensor):
    pass


def test_a_linear_with_a_subclass_as_its_bias_is_called():
    model = seeded(nn.Sequential, nn.Dropout(), nn.Linear(8, 8))
    fused = gems_dropout.fuse(model)
    del fused[1].bias
    fused[1].bias = values(8).as_subclass(Marked)
    assert type(fused(values(4, 8))) is Marked and "no plain tensor" in sites(fused)[""].reason


def test_a_model_that_is_first_read_inside_mc_dropout_runs_fused_afterwards():
    class Dropout(nn.Dropout):
        pass

    model = seeded(nn.Sequential, nn.GELU(), Dropout())
    with gems_dropout.nn.mc_dropout(model):
        assert (gems_dropout.fuse(model).eval()(values(9, 8)) == 0).any()
    model.train()(values(9, 8))
    assert sites(model)[""].fused_calls == 1
