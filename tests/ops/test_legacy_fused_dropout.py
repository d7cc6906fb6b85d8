import types

import pytest
import torch

import contracts
import gems_dropout
from gems_dropout import ops
from helpers import DEVICE, ON_GPU, assert_same, leaf, rng_state, served, values

pytestmark = pytest.mark.legacy_fused_dropout


class TestLegacyFusedDropout(contracts.ReturnsMaskContract):
    name = "_fused_dropout"
    mask_type = torch.uint8

    def aten(self, input, p):
        return torch._fused_dropout(input, 1 - p)

    def launcher(self, input, p):
        return ops._fused_dropout(input, 1 - p)


def test_a_private_generator_decides_and_spares_the_default(backend):
    generator, state = torch.Generator(DEVICE).manual_seed(3), rng_state()
    first, second = (torch._fused_dropout(values(256), 0.7, generator) for _ in range(2))
    assert not torch.equal(first[1], second[1]) and served("_fused_dropout") == 2
    assert_same(ops._fused_dropout(values(256), 0.7, generator.manual_seed(3)), first)
    assert_same(rng_state(), state)
    if ON_GPU:
        gems_dropout.disable()
        assert_same(torch._fused_dropout(values(256), 0.7, generator), second)


def test_a_generator_on_another_device_is_refused():
    generator = torch.Generator() if ON_GPU else types.SimpleNamespace(device=torch.device("cuda"))
    contracts.assert_refused(
        RuntimeError, "generator is on", lambda x: ops._fused_dropout(x, 0.5, generator), values(8)
    )


def test_the_backward_is_differentiable(backend):
    input, incoming = leaf(64), leaf(64, seed=1)
    output, mask = torch._fused_dropout(input, 0.5)
    (grad,) = torch.autograd.grad(output, input, incoming, create_graph=True)
    assert_same((grad, *torch.autograd.grad(grad.sum(), incoming)), (incoming * mask * 2, mask * 2.0))
    assert served("_fused_dropout") == 1
