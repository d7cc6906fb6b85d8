"""What `fuse` leaves as it is says why, and computes what it did."""

import copy

import pytest
import torch
from torch import nn

import gems_dropout
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import DEVICE, leaf, saved_by, values


class Normed(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.dropout, self.norm, self.gain = nn.Dropout(0.3), norm(8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.norm(self.dropout(x) + x) * self.gain


def test_a_module_with_a_forward_of_its_own():
    model = seeded(Normed)
    model.forward = torch.sin
    assert "forward of its own" in sites(assert_faithful(model, values(4, 8)))[""].reason


def test_a_residual_that_draws_when_it_is_read():
    class Model(Normed):
        def forward(self, x):
            return self.dropout(x) + self.gain * x + self.dropout(x) * 1

    class Listed(Normed):
        def forward(self, x):
            return self.dropout(x) + self.tables[0]

    model, listed = seeded(Model), seeded(Listed)
    listed.tables = nn.ParameterList([values(4, 8)])
    for each, holder, name in (model, "", "gain"), (listed, "tables", "0"):
        pair = gems_dropout.fuse(copy.deepcopy(each)), each
        for twin in pair:
            nn.utils.parametrize.register_parametrization(twin.get_submodule(holder), name, nn.Dropout())
        assert_close_to(*[step(twin, values(4, 8), backend=stock) for twin in pair])
        assert "could run other code" in sites(pair[0])[""].reason


def test_a_linear_whose_result_is_refused_runs_twice_only_once():
    class Model(Normed):
        def forward(self, x):
            return self.dropout(self.dense(x)) + self.gain

    model = seeded(Model)
    model.dense = seeded(nn.Linear, 8, 8)
    fused = assert_faithful(model, values(4, 8))
    assert len(saved_by(lambda: fused(leaf(4, 8)))) == len(saved_by(lambda: model(leaf(4, 8))))
    assert "shape" in sites(fused)[""].reason


def test_a_bias_that_broadcasts_is_left_to_its_linear():
    model = seeded(nn.Sequential, nn.Linear(8, 8), nn.GELU(), nn.Dropout())
    model[0].bias = nn.Parameter(values(1))
    assert patterns_run(assert_faithful(model, values(4, 8)))


@pytest.mark.parametrize(("child", "setting", "reason"), [("dropout", "p", "p is no"), ("norm", "eps", "eps is no")])
def test_a_tensor_in_place_of_a_number(child, setting, reason):
    model = seeded(Normed)
    setattr(getattr(model, child), setting, torch.tensor(0.25, device=DEVICE))
    assert reason in sites(assert_faithful(model, values(4, 8)))[""].reason


def test_an_rms_norm_of_a_transposed_sum():
    assert "not row-major" in sites(assert_faithful(seeded(Normed, nn.RMSNorm), values(8, 4).t()))[""].reason


def test_an_activation_in_place_on_the_callers_tensor():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Dropout(0.3))
    fused = assert_faithful(model, values(4, 8), call=lambda model, x: model(x * 1))
    assert "in place" in sites(fused)[""].reason
