import pytest
import torch

import contracts
import reference
from helpers import THREADS, assert_same, generator_at, leaf, served

pytestmark = pytest.mark.feature_dropout


class TestFeatureDropout(contracts.FeatureContract, contracts.NoiseContract):
    name = "feature_dropout"


@pytest.mark.filterwarnings("ignore:dropout2d")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("module", "shape", "channel_dims"),
    [
        (torch.nn.Dropout1d, (32, 5), 1),
        (torch.nn.Dropout2d, (6, 8, 5), 2),
        (torch.nn.Dropout2d, (6, 8, 5, 4), 2),
        (torch.nn.Dropout3d, (32, 3, 5, 4), 1),
    ],
)
def test_modules_read_their_input_as_stock_does_and_pass_a_gradient(backend, module, shape, channel_dims, inplace):
    input = leaf(*shape)
    with generator_at(4):
        output = module(0.5, inplace)(input.clone())
    output.sum().backward()
    channels = torch.ones(1, input.shape[:channel_dims].numel(), 1)
    noise, _ = reference.stock_dropout("feature_dropout", channels, 0.5, reference.Gpu(4, 0, THREADS))
    assert_same(
        input.grad.flatten(channel_dims).flatten(0, -2), noise[0].expand(-1, input.shape[channel_dims:].numel())
    )
    assert_same(output, input * input.grad)
    assert served() == 1
