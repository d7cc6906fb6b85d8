"""An op that raises in a graph is seen as if the module's own code had run."""

import traceback

import pytest
import torch
from torch import nn

import gems_dropout
from fusing import seeded, sites, stock
from helpers import DEVICE, assert_same, rng_state, values

INPUT, GOOD, BAD = values(4, 8), torch.eye(3), -torch.eye(3)  # The host checks those on it at once.


class Factorises(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout, self.norm, self.events = nn.Dropout(), nn.BatchNorm1d(8), []

    def forward(self, x, matrix):
        self.began = True
        x = x + self.dropout(x)
        with torch.autocast(DEVICE.type), torch.no_grad():
            factor = torch.linalg.cholesky(matrix)
        return x, factor


class Catches(Factorises):
    def forward(self, x, matrix):
        try:
            return super().forward(x, matrix)
        except torch.linalg.LinAlgError:
            return self.dropout(x), None


class Normalises(Factorises):
    def forward(self, x, matrix):
        x = self.norm(x)
        return x + self.dropout(x), torch.linalg.cholesky(matrix)


class NormalisesAndCatches(Normalises):
    def forward(self, x, matrix):
        try:
            return super().forward(x, matrix)
        except torch.linalg.LinAlgError:
            return x, None


def warm(make):
    fused = gems_dropout.fuse(seeded(make))
    fused(INPUT, GOOD)
    return fused


def test_the_traceback_the_side_effects_and_the_generator_are_its_own():
    def outcome(model):
        torch.manual_seed(0)
        model.began = False
        with pytest.raises(torch.linalg.LinAlgError) as raised, stock():
            model(INPUT, BAD)
        last = traceback.extract_tb(raised.tb)[-1]
        return last.line, last.name, model.began, raised.value.__context__, rng_state().tolist()

    fused = warm(Factorises)
    assert sites(fused)[""].fused_calls == 1 and outcome(fused) == outcome(seeded(Factorises))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled(DEVICE.type)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


def test_an_except_clause_runs_and_a_graph_that_keeps_raising_is_given_up():
    fused, model = warm(Catches), seeded(Catches)
    for seed in range(4):
        with stock():
            assert_same(*[(torch.manual_seed(seed), each(INPUT, BAD)[0])[1] for each in (fused, model)])
    assert "keeps raising" in sites(fused)[""].reason


def test_after_a_write_the_error_is_raised_once_and_shows_the_models_line():
    fused = warm(Normalises)
    with pytest.raises(torch.linalg.LinAlgError) as raised:
        fused(INPUT, BAD)
    assert "torch.linalg.cholesky(matrix)" in str(raised.value.__cause__) and fused.norm.num_batches_tracked == 2


def test_code_that_writes_and_catches_is_not_captured():
    fused = warm(NormalisesAndCatches)
    assert fused(INPUT, BAD)[1] is None and "could not run again" in sites(fused)[""].reason


def test_bad_input_in_the_first_call_raises_stocks_error_and_good_input_is_then_fused():
    fused = gems_dropout.fuse(seeded(nn.Sequential, nn.Dropout(), nn.Linear(8, 2)))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused(values(4, 7))
    fused(INPUT)
    assert sites(fused)[""].fused_calls == 1
