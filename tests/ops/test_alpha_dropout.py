import pytest
import torch

import contracts
from helpers import served, values

pytestmark = pytest.mark.alpha_dropout


class TestAlphaDropout(contracts.NoiseContract):
    name = "alpha_dropout"


def test_mean_and_deviation_are_kept(backend):
    output = torch.alpha_dropout(values(1_000_000), 0.2, True)
    assert abs(output.mean()) < 0.01 and abs(output.std() - 1) < 0.01
    assert served("alpha_dropout") == 1
