import pytest

import contracts

pytestmark = pytest.mark.alpha_dropout_


class TestInPlaceAlphaDropout(contracts.InPlaceContract, contracts.NoiseContract):
    name = "alpha_dropout_"
