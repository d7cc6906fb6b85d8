"""`--fuse`. It changes `torch.nn.Module` for good, so each test undoes that."""

import collections
import copy
import gc
import pickle

import pytest
import torch
from torch import nn

import gems_dropout
from gems_dropout.fusion.automatic import AutomaticFusion
from helpers import DEVICE, values

CALL = nn.Module.__call__


@pytest.fixture
def fusion(monkeypatch):
    for name in ("__call__", "__setstate__", "__getstate__"):
        monkeypatch.setattr(nn.Module, name, getattr(nn.Module, name))
    for kind in ("module", "parameter"):
        monkeypatch.setattr(nn.modules.module, f"_global_{kind}_registration_hooks", collections.OrderedDict())
    return AutomaticFusion()


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.2)).to(DEVICE)


def calls(fusion):
    return {site.name: (site.fused_calls, site.unfused_calls) for site in fusion.sites() if site.pattern}


def test_each_model_is_fused_for_its_first_call_and_nothing_of_ours_stays_in_later_calls(fusion):
    first, second = mlp(), nn.ModuleDict({"inner": mlp()})
    first(values(4, 8))
    assert nn.Module.__call__ is CALL
    second.inner(values(4, 8))
    nn.MSELoss()
    assert nn.Module.__call__ is CALL
    mlp()(values(4, 8))
    gc.collect()
    assert calls(fusion) == {"Sequential": (2, 0), "ModuleDict.inner": (1, 0)}


def test_copies_and_changed_models_are_fused_too(fusion):
    original = nn.Sequential(nn.GELU())
    original(values(4, 8))
    original.append(nn.Dropout())
    copied = copy.deepcopy(original)
    for model in (copied, original):
        model(values(4, 8))
    assert calls(fusion) == {"Sequential": (2, 0)}


def test_the_programs_own_exclusions_stay(fusion):
    model = gems_dropout.fuse(nn.Sequential(mlp(), mlp()), exclude=["0"])
    model(values(4, 8))
    assert calls(fusion) == {"Sequential.1": (1, 0)}


@pytest.mark.parametrize("is_inside_a_function", [False, True])
def test_a_compiled_model_has_no_graph_break_and_settles(fusion, compiler, is_inside_a_function):
    model = mlp()
    step = (lambda input: model(input)) if is_inside_a_function else model
    compiled = compiler(step, backend="aot_eager", fullgraph=True)
    for stance in ["default"] * (1 + is_inside_a_function) + ["fail_on_recompile"]:
        with torch.compiler.set_stance(stance):
            compiled(values(4, 8)).sum().backward()
    model(values(4, 8))
    assert nn.Module.__call__ is CALL and [site.fused_calls for site in fusion.sites()] == [1]


def test_a_model_that_cannot_be_fused_still_runs(fusion, monkeypatch):
    monkeypatch.setattr("gems_dropout.fusion.automatic.fuse_modules", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="Sequential is not fused: ZeroDivisionError"):
        assert mlp()(values(4, 8)).shape == (4, 8)


def test_a_forked_child_counts_from_zero(fusion):
    model = mlp()
    model(values(4, 8))
    fusion.reset_counts()
    model(values(4, 8))
    assert calls(fusion) == {"Sequential": (1, 0)}


def test_an_exclusion_also_covers_what_is_added_to_an_excluded_module_later(fusion):
    fusion._exclude = ["0"]
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.GELU())), mlp())
    model(values(4, 8))
    model[0][0].append(nn.Dropout())
    model(values(4, 8))
    assert calls(fusion) == {"Sequential.1": (2, 0)} and "excluded" in fusion.sites()[0].reason


def test_a_name_that_matches_in_no_model_is_kept_with_the_nearest(fusion):
    fusion._exclude, fusion.unmatched = ["iner", "inner"], dict.fromkeys(["iner", "inner"])
    for model in (nn.ModuleDict({"inner": mlp()}), mlp()):
        nn.Identity()(model)
    assert fusion.unmatched == {"iner": "inner"}


class HasItsOwnState(nn.Sequential):
    def __getstate__(self):
        return dict(vars(self))


def test_a_pickle_needs_the_package_only_if_the_program_asked_for_fusion(fusion):
    models = [mlp(), HasItsOwnState(*mlp()), gems_dropout.fuse(mlp())]
    for model in models:
        model(values(4, 8))
    pickles = [*map(pickle.dumps, models)]
    assert [b"gems_dropout." in each for each in pickles] == [False, False, True] and b"gems" not in pickles[0]
    assert pickle.loads(pickles[1]).forward(values(4, 8)).shape == (4, 8)


class Slicing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.tail = nn.ModuleList([mlp(), mlp()]), nn.Sequential(mlp(), nn.Tanh())
        self.gains = nn.ParameterList([torch.ones(8), torch.ones(8)])

    def forward(self, x):
        self.tail = self.tail
        for layer, gain in zip(self.layers[:2], self.gains[:2], strict=True):
            x = layer(x) * gain
        return self.tail[:1](x)


def test_slices_in_a_forward_cost_nothing_once_the_model_is_fused(fusion, monkeypatch):
    model = Slicing().to(DEVICE)
    model(values(4, 8))
    with monkeypatch.context() as patches:
        patches.setattr(fusion, "_await_call", lambda: pytest.fail("it stands in for Module.__call__ again"))
        model(values(4, 8))
    assert sorted(calls(fusion).values()) == [(2, 0)] * 3


def test_a_new_model_of_known_modules_is_fused(fusion):
    parts = nn.ModuleList([nn.GELU(), nn.Dropout()])
    parts[0](values(4, 8))
    nn.Sequential(*parts)(values(4, 8))
    gc.collect()
    assert calls(fusion) == {"Sequential": (1, 0)}
