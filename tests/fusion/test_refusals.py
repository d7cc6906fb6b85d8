"""What `fuse` leaves as it is says why, and computes what it did."""

import pytest
import torch
from torch import nn

import gems_dropout
from fusing import assert_faithful, seeded, sites
from gems_dropout.runtime.private import torch_private
from helpers import DEVICE, values


class Normed(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.dropout, self.norm, self.gain = nn.Dropout(0.3), norm(8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.norm(self.dropout(x) + x) * self.gain


def test_a_module_with_a_forward_of_its_own():
    model = seeded(Normed)
    model.forward = model.forward
    assert "forward of its own" in sites(gems_dropout.fuse(model))[""].reason and type(model) is Normed


def test_a_parametrised_module():
    model = nn.utils.parametrize.register_parametrization(seeded(Normed), "gain", nn.Tanh())
    assert "manages its class" in sites(assert_faithful(model, values(4, 8)))[""].reason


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


def test_a_replica_counts_with_its_module():
    model = gems_dropout.fuse(seeded(Normed))
    replica = getattr(model, torch_private.REPLICATE)()
    replica.gain = model.gain.detach()
    replica(values(4, 8))
    assert sites(model)[""].fused_calls == 1
