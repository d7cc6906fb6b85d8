"""What a comparison needs: fusion can be paused, or set aside, and comes back as it was."""

import cProfile
import pstats

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import mlp, seeded, sites
from gems_dropout.fusion import marks
from gems_dropout.fusion.installing import fusion_set_aside
from gems_dropout.fusion.pausing import fusion_paused
from helpers import values


@pytest.mark.parametrize("is_paused_in_forward", [False, True])
def test_a_switch_between_a_checkpoints_passes_does_no_harm(is_paused_in_forward):
    model = gems_dropout.fuse(seeded(mlp))
    forward = lambda: checkpoint(lambda x: model(x).sin(), values(2, 8), use_reentrant=False).sum()  # noqa: E731
    torch.manual_seed(0)
    with fusion_paused() if is_paused_in_forward else torch.enable_grad():
        expected = torch.autograd.grad(forward(), model[0].weight)
        torch.manual_seed(0)
        loss = forward()
    with torch.enable_grad() if is_paused_in_forward else fusion_paused():
        torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected)


def test_a_pause_costs_a_call_no_more_than_its_entry():
    model = gems_dropout.fuse(seeded(mlp))
    with fusion_paused(), cProfile.Profile() as profile:
        model(values(2, 8))
    called = {name for file, _, name in pstats.Stats(profile).stats if file == marks.__file__}
    assert called == {"enter"}


def test_what_is_set_aside_comes_back_with_its_counts():
    model = nn.Sequential(gems_dropout.fuse(seeded(mlp)), seeded(mlp))
    model(values(2, 8))
    before = sites(model)
    with fusion_set_aside(model):
        gems_dropout.fuse(model, exclude=["0"])(values(2, 8))
        assert [site.fused_calls for site in sites(model).values() if site.name] == [0, 1]
    assert sites(model) == before and before["0"].fused_calls == 1
