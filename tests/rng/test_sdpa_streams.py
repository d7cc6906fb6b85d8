"""SDPA's streams, in the reference, in plain operations and in the kernels, against what a GPU recorded."""

import functools
import hashlib
import json

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from gems_dropout.rng.bit_words import quartets
from gems_dropout.rng.sdpa_streams import EfficientPattern, FlashPattern
from gems_dropout.runtime.declining import Declined
from helpers import DEVICE, ON_GPU, ROOT, generator_at, probabilities, served
from sdpa import NAME, by_atens_op, revealed, serving, stocks_keep

RECORDED = [*map(json.loads, (ROOT / "tests/golden/sdpa_masks.jsonl").read_text().splitlines()[1:])]
PATTERNS = {"flash": FlashPattern(), "efficient": EfficientPattern()}


def digest(keep):
    return hashlib.sha256(keep.contiguous().cpu().numpy().tobytes()).hexdigest()[:16]


def drawn(backend, shape, p, seed, offset):
    """The kernel's mask, and where it leaves the generator."""

    def attend(*factors):
        with generator_at(seed, offset) as generator, serving():
            output = by_atens_op(backend, *factors, p=p)
            offsets.append(generator.get_offset())
        return output

    offsets = []
    keep = revealed(attend, shape)
    assert served(NAME)
    return keep, offsets[0]


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['backend']}-{case['mask']}")
def test_a_recorded_mask(case):
    arguments = [case[name] for name in ("backend", "shape", "p", "seed", "offset")]
    keep, advance = stocks_keep(*arguments)
    assert (digest(keep), case["offset"] + advance) == (case["mask"], case["offset_after"])
    if ON_GPU or keep.numel() < 10**6:
        keep, offset = drawn(*arguments)
        assert (digest(keep), offset) == (case["mask"], case["offset_after"])


@pytest.mark.parametrize("backend", PATTERNS)
@hypothesis.settings(max_examples=8)
@hypothesis.given(
    st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 140), st.integers(1, 140)),
    probabilities,
    st.sampled_from([7, 7 + 2**32, 2**64 - 1]),
    st.sampled_from([0, 2**32 - 8, 2**34 - 4]),
)
def test_kernels_and_plain_operations_draw_the_references_mask(backend, shape, p, seed, offset):
    (expected, advance), pattern = stocks_keep(backend, shape, p, seed, offset), PATTERNS[backend]
    keep, offset_after = drawn(backend, shape, p, seed, offset)
    assert torch.equal(keep.cpu(), expected) and offset_after == offset + advance
    as_tensor = functools.partial(torch.tensor, device=DEVICE)
    plain = pattern.plain_keep(shape, pattern.threshold(p), as_tensor(seed - (seed >> 63 << 64)), as_tensor(offset))
    assert torch.equal(plain.cpu(), expected)


def test_words_of_bits_are_declined_for_a_mask_that_runs_down_the_columns():
    with pytest.raises(Declined, match="along its rows"):
        quartets((8, 8), (1, 8), 0, draw_of=None, keep=None)
