import pytest
import torch

import contracts

pytestmark = pytest.mark.legacy_masked_scale


class TestMaskedScale(contracts.ReadsMaskContract):
    name = "_masked_scale"
    mask_type = torch.uint8
