"""The portable stream: its known answers, and that nothing but key, p and shape decides a mask."""

import math

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import reference
from gems_dropout import functional
from helpers import (
    DEVICE,
    DTYPES,
    LAYOUTS,
    arrangements,
    assert_at_chance,
    assert_same,
    probabilities,
    shapes,
    values,
    with_gradient,
)


def test_the_reference_knows_philox():
    assert reference.philox(0, 0, 0).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize(
    ("key", "p", "first", "entries"),
    [
        (0, 0.5, 0, "01111010000010101111001011101010"),
        (42, 0.1, 0, "11011111111111111111110011111101"),
        (2**64 - 1, 0.75, 0, "00000000001000000110011000110100"),
        (42, 0.5, 2**34 - 8, "11100001000000110011101111000010"),
    ],
)
def test_known_answers(device, key, p, first, entries):
    expected = torch.tensor([entry == "1" for entry in entries])
    signed = torch.tensor([(key + 2**63) % 2**64 - 2**63], device=device)
    assert_same(reference.portable_keep((32,), p, key, first), expected)
    assert_same(torch.ops.gems_dropout.keep_mask(signed, [32], p, [1], first), expected)
    assert_same(torch.ops.gems_dropout.keep_mask(signed, [27], p, [1], first + 5), expected[5:])
    if not first:
        for same_key in (key, key + 2**64, key - 2**64, signed):
            assert_same(functional.keep_mask((32,), p, same_key, device=device), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_generated_calls_match_the_reference(device, dtype):
    @hypothesis.given(shapes(), probabilities | st.just(1.0), st.integers(0, 2**64 - 1), st.data())
    def check(shape, p, key, data):
        shared = tuple(dim for dim in range(len(shape)) if data.draw(st.integers(0, 3)) == 3)
        input, grad = (data.draw(arrangements(len(shape))).tensor(shape, dtype, seed).to(device) for seed in (0, 1))
        actual = with_gradient(
            lambda x: functional.dropout(x, p, shared_dims=shared, key=key), input.requires_grad_(), grad
        )
        assert_same(actual, [reference.portable_dropout(each, p, key, shared) for each in (input, grad)])
        assert actual[0].stride() == torch.empty_like(input).stride()

    check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 16, 6, 8), (2, 3, 33, 65)], ids=str)
def test_one_mask_in_every_layout(device, layout, shape):
    input = LAYOUTS[layout](values(*shape, dtype=torch.bfloat16).to(device))
    expected = reference.portable_dropout(input, 0.3, 5)
    assert_same(functional.dropout(input, 0.3, key=5), expected)
    if layout != "expanded":
        assert functional.dropout(input, 0.3, inplace=True, key=5) is input
        assert_same(input, expected)


@pytest.mark.parametrize("vectors", [1, 4])
def test_one_mask_at_every_block_size(monkeypatch, vectors):
    monkeypatch.setattr("gems_dropout.tiling.vectors.VECTORS_PER_THREAD", vectors)
    monkeypatch.setattr("gems_dropout.tiling.vectors.INTERPRETER_BLOCK", 256 * vectors)
    for input in (values(33, 65), values(65, 33).T, values(64, 32).T):
        assert_same(functional.dropout(input, key=5), reference.portable_dropout(input, 0.5, 5))


@pytest.mark.parametrize("p", [0.0, 0.001, 0.1, 0.9, 1.0])
def test_the_rate(p):
    count = 2**20
    dropped = (functional.dropout(torch.ones(count, dtype=torch.bfloat16, device=DEVICE), p) == 0).sum()
    assert abs(dropped - count * p) <= 5 * math.sqrt(count * p * (1 - p))
    assert abs(functional.keep_mask((count,), p, 3, device=DEVICE).sum() - count * (1 - p)) <= 5 * math.sqrt(
        count * p * (1 - p)
    )


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_rows_and_adjacent_keys_are_independent(p):
    mask = functional.keep_mask((512, 512), p, 7, device=DEVICE)
    for gap in (1, 2, 3, 4, 8):
        assert_at_chance(mask[:, gap:], mask[:, :-gap], p)
        assert_at_chance(mask[gap:], mask[:-gap], p)
    for other in (6, 8, 7 + 2**32, 7 + 2**63):
        assert_at_chance(mask, functional.keep_mask((512, 512), p, other, device=DEVICE), p)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("count", [512, 4096, 4098])
def test_consecutive_calls_share_nothing(dtype, count):
    first, second = (functional.dropout(torch.ones(count, dtype=dtype, device=DEVICE)) != 0 for _ in range(2))
    for shift in range(-16, 17):
        assert_at_chance(first, second.roll(shift), 0.5)


def test_a_word_that_equals_the_threshold_is_kept_and_the_one_below_is_not(device):
    word = int(reference.philox(7, 0)[2])
    kept = [functional.keep_mask((4,), (word + step) / 2**32, 7, device=device)[2].item() for step in (0, 0.5, 1)]
    assert kept == [True, True, False]


def test_a_shard_has_its_part_of_the_whole_mask(device):
    shard = torch.ops.gems_dropout.keep_mask(torch.tensor([7], device=device), [5, 3], 0.3, [11, 1], 13)
    assert_same(shard, reference.portable_keep((6, 11), 0.3, 7)[1:, 2:5])
