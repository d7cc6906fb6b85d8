import pytest

import contracts

pytestmark = pytest.mark.feature_alpha_dropout_


class TestInPlaceFeatureAlphaDropout(contracts.FeatureContract, contracts.InPlaceContract, contracts.NoiseContract):
    name = "feature_alpha_dropout_"
