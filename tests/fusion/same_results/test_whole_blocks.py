"""A dropout is found through children, helpers, `if`s and tuples, and nothing else changes its turn."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import gems_dropout
from fusing import Calls, assert_close_to, assert_faithful, fused_function, patterns_run, seeded, sites, step, stock
from helpers import DEVICE, values

INPUTS = values(6, 8), values(6, 8, seed=1)


def test_distilberts_dropouts_are_found():
    config = transformers.DistilBertConfig(dim=16, hidden_dim=16, n_heads=2, n_layers=3, vocab_size=20)
    fused = assert_faithful(seeded(transformers.DistilBertModel, config), torch.arange(12, device=DEVICE).view(2, 6))
    assert patterns_run(fused) == {"attention", "dropout, residual, norm"}


class WideBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
        self.relu, self.rate = nn.ReLU(inplace=True), 0.3

    def forward(self, x):
        out = self.relu(self.norm(self.first(x)))
        if self.rate > 0:
            out = F.dropout(out, p=self.rate, training=self.training)
        return torch.add(x, self.second(out))


def test_a_wide_resnets_dropout_is_found_and_its_statistics_move_once(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    fused = assert_faithful(model := seeded(WideBlock), values(3, 4, 5, 5))
    assert patterns_run(fused) == {"activation, dropout"}
    torch.testing.assert_close(fused.state_dict(), model.state_dict())


def propagate(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


def drop_between_layers(x, training):
    return F.dropout(x.relu(), 0.5, training)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(3)])

    def forward(self, x, edges):
        for at, layer in enumerate(self.layers):
            x = propagate(layer(x), edges)
            x = drop_between_layers(x, self.training) if at < 2 else x
        return x


def test_a_graph_nets_dropouts_are_found_in_a_helper(launches):
    edges = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 0, 4, 5, 3]], device=DEVICE)
    assert patterns_run(assert_faithful(seeded(GraphNet), INPUTS[0], edges)) == {"activation, dropout"}
    assert [*launches].count("fused_dropout_kernel") == 2


def written_between(x, r):
    dropped = F.dropout(x := x * 1)
    x.mul_(2)
    return dropped + r, x


def switched_between(x, r):
    dropped = F.dropout(x)
    with torch.autocast(DEVICE.type):
        return dropped + r


def in_place_on_the_residual(x, r):
    r = r * 1
    r += F.dropout(x)
    return r


NOT_ONE_CALL = {
    "a draw in between": lambda x, r: F.dropout(x) + r * torch.rand_like(r),
    "a write in between": written_between,
    "a switch in between": switched_between,
    "another user": lambda x, r: ((dropped := F.dropout(x)) + r, dropped),
    "its own residual": lambda x, r: (dropped := F.dropout(x)) + dropped,
    "a sum in place on the residual": in_place_on_the_residual,
    "a scaled sum": lambda x, r: torch.add(r, F.dropout(x), alpha=2),
    "an activation in place on a tensor that others see": lambda x, r: (F.dropout((y := x * 1).view(6, 8).relu_()), y),
    "another slope": lambda x, r: F.dropout(F.leaky_relu(x, 0.2)),
    "a wide Linear": lambda x, r: F.linear(F.dropout(x), r.repeat(30, 1)),
}


@pytest.mark.parametrize("name", NOT_ONE_CALL)
def test_what_one_call_would_change_runs_as_it_is_written(name):
    fused = fused_function(NOT_ONE_CALL[name])
    assert_close_to(*[step(each, *INPUTS, backend=stock) for each in (fused, Calls(NOT_ONE_CALL[name]))])
    assert "stock_dropout(" in gems_dropout.fused_code(fused) and not sites(fused)[""].fused_calls


def test_a_residual_may_be_made_after_the_dropout_and_dead_users_do_not_count():
    def function(x, r):
        dropped = F.dropout(x)
        dropped.mean().exp()
        return dropped + r.view_as(dropped).type_as(dropped).sin()

    assert patterns_run(assert_faithful(Calls(function), *INPUTS)) == {"dropout, residual"}


def test_a_linear_whose_result_is_refused_runs_twice_only_once():
    def function(x, weight, residual):
        return F.rms_norm(residual + F.dropout(F.linear(x, weight, weight[0])), (8,))

    inputs = values(8, 8), values(8, 8, seed=1), values(8, 8, seed=2).T
    fused = assert_faithful(Calls(function), *inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(fused, *inputs)
    assert [each.name for each in profile.events()].count("aten::linear") == 1
    assert patterns_run(fused) == {"dropout, residual"}
