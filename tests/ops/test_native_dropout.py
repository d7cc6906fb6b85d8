import pytest
import torch

import contracts
from gems_dropout import ops
from helpers import ON_GPU, assert_same, leaf, rng_state, served, values

pytestmark = pytest.mark.native_dropout


class TestNativeDropout(contracts.ReturnsMaskContract):
    name = "native_dropout"
    mask_type = torch.bool
    launcher = staticmethod(ops.dropout)

    def aten(self, input, p):
        # None trains too, though aten then leaves the scale out of the gradient.
        return torch.native_dropout(input, p, input.requires_grad or None)


@pytest.mark.parametrize("op", [ops.dropout, torch.native_dropout])
def test_eval_copies_and_p_1_zeroes_without_drawing(backend, op):
    input, state = values(4, 8).abs(), rng_state()
    output, mask = op(input, 0.5, False)
    assert torch.equal(output, input) and output.data_ptr() != input.data_ptr() and mask.all()
    assert_same(rng_state(), state)
    assert_same(op(input, 1.0, True), (torch.zeros_like(input), torch.zeros_like(mask)))
    if ON_GPU or op is ops.dropout:  # Stock's CPU kernel draws at p = 1.
        assert_same(rng_state(), state)


def test_autograd_reaches_the_backward_kernel(backend):
    input = leaf(64)
    output, mask = torch.native_dropout(input, 0.5, True)
    output.sum().backward()
    assert_same(input.grad, mask * 2.0)
    assert served("native_dropout") == served("native_dropout_backward") == 1


@pytest.mark.parametrize(("p", "train", "factor"), [(0.5, False, 1.0), (1.0, True, 0.0)])
def test_the_launchers_edges_have_a_gradient(p, train, factor):
    input = leaf(8)
    assert_same(torch.autograd.grad(ops.dropout(input, p, train)[0].sum(), input)[0], torch.full_like(input, factor))
