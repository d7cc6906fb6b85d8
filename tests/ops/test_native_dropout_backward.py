import pytest
import torch

import contracts

pytestmark = pytest.mark.native_dropout_backward


class TestNativeDropoutBackward(contracts.ReadsMaskContract):
    name = "native_dropout_backward"
    mask_type = torch.bool
