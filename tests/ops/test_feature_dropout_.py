import pytest

import contracts

pytestmark = pytest.mark.feature_dropout_


class TestInPlaceFeatureDropout(contracts.FeatureContract, contracts.InPlaceContract, contracts.NoiseContract):
    name = "feature_dropout_"
