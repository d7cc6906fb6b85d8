import pytest

import contracts

pytestmark = pytest.mark.feature_alpha_dropout


class TestFeatureAlphaDropout(contracts.FeatureContract, contracts.NoiseContract):
    name = "feature_alpha_dropout"
