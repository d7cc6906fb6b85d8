"""Stride arithmetic against PyTorch's own."""

import hypothesis
import hypothesis.strategies as st
import torch

from gems_dropout.tiling import indexing, strides
from helpers import arrangements, shapes

many = hypothesis.settings(max_examples=300)


@st.composite
def tensors(draw, least_rank=0):
    shape = draw(shapes(least_rank))
    return draw(arrangements(len(shape))).tensor(shape, torch.float32)


@many
@hypothesis.given(tensors(2), st.booleans(), st.data())
def test_a_product_is_laid_out_as_aten_does(tensor, per_channel, data):
    other = torch.empty_like(data.draw(arrangements(tensor.dim())).tensor(tensor.shape, torch.float32))
    if per_channel:
        other = tensor.new_empty(tensor.shape[:2] + (1,) * (tensor.dim() - 2))
    assert (
        strides.product_strides(tensor.shape, tensor.stride(), other.shape, other.stride()) == (tensor * other).stride()
    )


@many
@hypothesis.given(tensors())
def test_overlap_and_density(tensor):
    reach = strides.extent(tensor.shape, tensor.stride())
    addresses = torch.arange(reach).as_strided(tensor.shape, tensor.stride()).unique()
    assert strides.may_overlap(tensor.shape, tensor.stride()) == (len(addresses) < tensor.numel())
    assert strides.is_dense(tensor.shape, tensor.stride()) == (len(addresses) == tensor.numel() == reach)


@many
@hypothesis.given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_multiplying_is_exact_and_fits_32_bits(value, index):
    by = indexing.divisor(value)
    for each in (index, index // value * value, max(index // value * value - 1, 0), 2**31 - 1):
        assert each * by.multiplier >> by.shift == each // value
    assert by.multiplier < 2**32
