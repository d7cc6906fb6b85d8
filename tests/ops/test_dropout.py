import pytest
import torch

import contracts
import gems_dropout
import reference
from helpers import DEVICE, LAYOUTS, assert_same, generator_at, rng_state, served, values

pytestmark = pytest.mark.dropout


class TestDropout(contracts.DropoutContract):
    name = "dropout"


def test_the_output_can_be_rebuilt(backend):
    input = values(64).requires_grad_()
    with gems_dropout.recompute_outputs():
        square = torch.dropout(input, 0.5, True).square()
    assert_same(torch.autograd.grad(square.sum(), input)[0], input * (square != 0) * 8)
    assert gems_dropout.stats()["dropout"].outputs_rebuilt == 1


def test_64_bit_indices_give_the_same_bits(monkeypatch):
    monkeypatch.setattr("gems_dropout.tiling.indexing.INT32_LIMIT", 0)
    for layout in ("contiguous", "column_slice", "channels_last_every_second"):
        TestDropout().assert_matches(lambda layout=layout: LAYOUTS[layout](values(3, 5, 7, 24)), 0.3)


@pytest.mark.gpu
def test_past_2_to_the_31_and_32_elements_and_no_memory_beyond_the_output():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 42 * 2**30:
        pytest.skip("needs 42 GiB of free GPU memory")
    for count in (2**31 + 1024, 2**32 + 1024):
        input = torch.empty(count, dtype=torch.float16, device=DEVICE).uniform_(1, 2).requires_grad_()
        with generator_at(7), gems_dropout.use_gems():
            torch.dropout(input[: 2**24], 0.3, True)  # the self-check
            torch.manual_seed(7)
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            ours, state = torch.dropout(input, 0.3, True), rng_state()
            assert torch.cuda.max_memory_allocated() - before < 2 * count + 2**22
        torch.manual_seed(7)
        theirs = torch.dropout(input, 0.3, True)
        assert torch.equal(ours, theirs) and torch.equal(state, rng_state())
        edges = [torch.autograd.graph.get_gradient_edge(each) for each in (ours, theirs)]
        del ours, theirs
        assert torch.equal(*[torch.autograd.grad([edge], input, input.detach())[0] for edge in edges])
        tail = gems_dropout.functional.dropout(input.detach(), 0.5, key=42)[-2048:] != 0
        assert_same(tail, reference.portable_keep((2048,), 0.5, 42, first=count - 2048))
        del input, edges
        torch.cuda.empty_cache()
    assert served("dropout") == 4
