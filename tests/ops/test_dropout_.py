import pytest

import contracts

pytestmark = pytest.mark.dropout_


class TestInPlaceDropout(contracts.InPlaceContract, contracts.NoiseContract):
    name = "dropout_"
