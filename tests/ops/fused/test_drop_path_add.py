"""The kernels of stochastic depth, against plain operations in fp64."""

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from gems_dropout.fusion.patterns.drop_path import joined
from gems_dropout.runtime.declining import Declined
from helpers import DEVICE, arrangements, assert_same, leaf, rng_state, values

pytestmark = pytest.mark.drop_path_add


def places(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def by_formula(input, scale, residual):
    noise = input.new_empty(len(input), *[1] * (input.dim() - 1)).bernoulli_(0.5)
    return residual + (input if scale is None else input * scale) * noise * 2


def fused(input, scale, residual, slots=None, samples=None):
    settings = {"recipe": "bernoulli", "is_residual_first": True, "inplace": False}
    return joined(0.5, input=input, scale=scale, residual=residual, slots=slots, samples=samples, **settings)


def outcome(function, *tensors, is_twice=False):
    torch.manual_seed(2)
    output, leaves = function(*tensors), [each for each in tensors if each is not None and each.requires_grad]
    weights = values(*output.shape, dtype=output.dtype, seed=5)
    grads = torch.autograd.grad((output * output * weights).sum(), leaves, create_graph=is_twice)
    grads = torch.autograd.grad(sum(each.square().sum() for each in grads), leaves) if is_twice else grads
    return output, grads, rng_state()


@hypothesis.given(st.data(), st.lists(st.sampled_from([1, 3, 8, 33]), min_size=1, max_size=3), st.booleans())
def test_any_layout_gets_the_formulas_result_or_is_declined(data, sizes, has_scale):
    shape = (5, *sizes)
    input = data.draw(arrangements(len(shape))).tensor(shape, torch.float64).requires_grad_()
    tensors = (
        input,
        leaf(shape[-1], dtype=torch.float64) if has_scale else None,
        leaf(*shape, dtype=torch.float64, seed=1),
    )
    before = rng_state()
    if isinstance(fused(*tensors), Declined):
        assert shape[-1] == 1 and torch.equal(rng_state(), before)
    else:
        torch.testing.assert_close(outcome(fused, *tensors), outcome(by_formula, *tensors))


@pytest.mark.parametrize("is_twice", [False, True], ids=["kernel", "second derivative"])
@pytest.mark.parametrize("needs", ["input scale residual", "input", "scale", "residual"])
def test_channels_last_with_each_gradient(launches, needs, is_twice):
    input, residual = [values(6, 5, 3, 40, dtype=torch.float64, seed=seed).permute(0, 3, 1, 2) for seed in (0, 1)]
    named = {"input": input, "scale": values(40, 1, 1, dtype=torch.float64), "residual": residual}
    tensors = [each.requires_grad_(name in needs) for name, each in named.items()]
    ours, expected = (outcome(each, *tensors, is_twice=is_twice) for each in (fused, by_formula))
    torch.testing.assert_close(ours, expected)
    assert ours[0].stride() == expected[0].stride() and "drop_path_add_kernel" in launches
    assert ("drop_path_add_backward_kernel" in launches) == (needs != "residual")


@pytest.mark.parametrize("is_twice", [False, True], ids=["kernel", "second derivative"])
@pytest.mark.parametrize("has_scale", [False, True])
def test_an_input_with_some_samples_goes_to_their_places(has_scale, is_twice):
    def of_subset(input, scale, residual):
        return fused(input, scale, residual, slots=places(-1, 1, -1, -1, 0), samples=places(4, 1, -1))

    def expected(input, scale, residual):
        return residual.index_add(0, places(4, 1), 2 * (input * scale if has_scale else input)[:2])

    tensors = [leaf(*shape, dtype=torch.float64, seed=at) for at, shape in enumerate([(3, 7, 12), (12,), (5, 7, 12)])]
    tensors[1] = tensors[1] if has_scale else None
    torch.testing.assert_close(*[outcome(each, *tensors, is_twice=is_twice) for each in (of_subset, expected)])


def test_gradients_repeat_bit_for_bit():
    tensors = leaf(8, 300, 40, dtype=torch.bfloat16), leaf(40), leaf(8, 300, 40, seed=1)
    assert_same(outcome(fused, *tensors), outcome(fused, *tensors))


def test_what_the_kernels_cannot_tile_is_declined_before_anything_is_drawn():
    before, maps, columns = rng_state(), values(4, 8, 3, 3), values(8, 4).T
    assert "innermost" in fused(maps, values(8, 1, 1), maps).reason
    assert "innermost" in fused(columns, None, columns).reason
    steps, numbers = values(3, 4, 8).transpose(0, 1), places(0, 1, 2, 3)
    assert "one after the other" in fused(steps, None, steps, slots=numbers, samples=numbers).reason
    assert torch.equal(rng_state(), before)
