import pytest
import torch

import contracts
import gems_dropout
import reference
from gems_dropout.ops.common import launching
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.targets import target
from helpers import DEVICE, LAYOUTS, THREADS, assert_same, generator_at, rng_state, served, values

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


@pytest.mark.parametrize(("advance", "packed"), [(4, False), (8, True)])
def test_the_launcher_follows_the_revision_that_stocks_advance_shows(monkeypatch, advance, packed):
    monkeypatch.setattr(launching, "_revisions", {})
    monkeypatch.setattr(launching, "as_stock", lambda op, vector, p, generator: generator.set_offset(advance))
    input = values(17 * THREADS + 8, dtype=torch.float16)
    with generator_at(5, 4) as generator:
        monkeypatch.setattr(target, "has_stock", True)
        _, mask = gems_dropout.ops.dropout(input, 0.5)
    keep, advance = reference.fused_keep(input, 0.5, reference.Gpu(5, 4, THREADS), packed=packed)
    assert_same((mask, generator.get_offset()), (keep, 4 + advance))


def test_under_a_dispatch_mode_the_launcher_is_atens_op():
    seen = []
    with torch_private.dispatch_mode(lambda op, *given, **named: seen.append(op) or op(*given, **named)):
        gems_dropout.ops.dropout(torch.ones(8, device=DEVICE), 0.5)
    assert torch.ops.aten.native_dropout.default in seen


@pytest.mark.parametrize("is_native", [False, True])
def test_what_cannot_be_known_during_capture_is_left_to_aten(monkeypatch, is_native):
    """The offset under the Python replayer, and a revision that has not been asked for."""
    draft, _ = draft_for(values(8))
    draft.is_captured = True
    monkeypatch.setattr(launching, "_revisions", {})
    monkeypatch.setattr(target, "has_stock", True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Declined, match="graph capture"):
        patch.setattr(launching.loading, "module", object() if is_native else None)
        launching.check_circumstances(draft)
        launching._stocks_revision(draft)
