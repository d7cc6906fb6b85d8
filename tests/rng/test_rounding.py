"""The last bit of stock's scales and thresholds, which random inputs almost never reach."""

import math

import numpy as np
import pytest
import torch

import reference
from gems_dropout import ops
from helpers import THREADS, assert_same, generator_at, values, with_gradient

GPU = reference.Gpu(3, 8, THREADS)


def test_forward_and_backward_round_the_scale_each_in_its_own_way(backend):
    forward, backward = np.float32(1 / float(np.float32(0.85))), np.float32(1 / 0.85)
    ones = torch.ones_like(values(64))
    output, gradient = with_gradient(lambda x: torch.dropout(x, 0.15, True), ones.clone().requires_grad_(), ones)
    found = output.max().item(), ops.dropout(ones, 0.15)[0].max().item(), gradient.max().item()
    assert forward != backward and found == (forward, forward, backward)


def assert_decided_at_the_edge(name, input, element, uniform, above):
    """A probability of keeping that equals an element's number drops it, and the next one up keeps it."""
    for keep_probability, is_kept in [(uniform, False), (above, True)]:
        p = 1 - keep_probability
        with generator_at(GPU.seed, GPU.offset):
            found = ops.dropout(input, p)[0] if name == "dropout" else ops.dropout_(input.clone(), p)
        assert_same(found, reference.stock_dropout(name, input.clone(), p, GPU)[0].detach())
        assert bool(found[element]) == is_kept and 1 - p == keep_probability


@pytest.mark.parametrize("name", ["dropout", "dropout_"])
def test_the_threshold_is_exact(name):
    count = 767  # It is odd and small, so element `e` takes the first word of thread `e`.
    words = GPU.words(np.arange(count), 0)[:, 0]
    element, word = int(words.argmin()), int(words.min())
    assert word < 2**23  # Only such a word has an fp32 number of its own.
    assert_decided_at_the_edge(name, values(count), element, (word + 0.5) * 2**-32, (word + 1.5) * 2**-32)


def test_the_threshold_of_fp64_noise_is_exact():
    first, second, *_ = GPU.words(np.arange(64), 0).T
    numbers = [int(low) ^ int(high) << 21 for low, high in zip(first, second, strict=True)]
    element = next(at for at, number in enumerate(numbers) if number > 2**52 and number % 2)
    uniform = numbers[element] * 2**-53 + 2**-54  # It rounds up, as does no smaller number to the same value.
    assert_decided_at_the_edge(
        "dropout_", values(64, dtype=torch.float64), element, uniform, math.nextafter(uniform, 1)
    )
