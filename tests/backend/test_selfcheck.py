import warnings

import pytest
import torch

import gems_dropout
import reference
from gems_dropout import check, cli
from gems_dropout.backend import selfcheck
from gems_dropout.backend.reasons import GRAPH_CAPTURE, MISMATCH
from gems_dropout.backend.table import OPS
from gems_dropout.streams.stock import Revision
from helpers import ON_GPU, THREADS, assert_same, generator_at, reasons, rng_state, set_rng_state, values


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """The self-check has not run yet, and will run even under the interpreter."""
    monkeypatch.setattr(selfcheck, "INTERPRETED", False)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "_warned", set())


@pytest.fixture
def other_pytorch(monkeypatch):
    """Replaces stock's `dropout` and `native_dropout`, as the probe sees them. Gives the generator and the probes."""
    with generator_at(11, 8) as generator:
        probes = []

        def install(*, packed=False, seed=11, extra_advance=0):
            def call_stock(op, input, p, train):
                gpu = reference.Gpu(seed, generator.get_offset(), THREADS)
                keep, advance = reference.fused_keep(input, 1 - p, gpu, packed=packed)
                generator.set_offset(gpu.offset + advance + extra_advance)
                probes.append(input.numel())
                output = reference._Scaled.apply(input, keep, p)
                return output if op.name == "dropout" else (output, keep)

            monkeypatch.setattr(selfcheck, "call_stock", call_stock)
            return generator, probes

        yield install


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("count", [4096, 4098])
def test_the_matching_revision_is_found_once_and_used(backend, other_pytorch, packed, count):
    generator, probes = other_pytorch(packed=packed)
    input = values(count, dtype=torch.float16)
    for _ in range(2):
        gpu = reference.Gpu(11, generator.get_offset(), THREADS)
        keep, advance = reference.fused_keep(input, 0.5, gpu, packed=packed)
        assert_same((torch.dropout(input, 0.5, True), generator.get_offset()), (input * keep * 2, gpu.offset + advance))
    assert list(selfcheck.verdicts.values()) == [Revision.PACKED if packed else Revision.BLOCK_PER_VISIT]
    assert len(probes) == 1 and probes[0] > 8 * THREADS


@pytest.mark.parametrize("fault", [{"seed": 12}, {"extra_advance": 4}], ids=str)
def test_a_mismatch_goes_to_stock_with_one_warning(other_pytorch, fault):
    other_pytorch(**fault)
    input, state = values(64), rng_state()
    expected = torch.dropout(input, 0.5, True)
    set_rng_state(state)
    with warnings.catch_warnings(record=True) as caught, gems_dropout.use_gems(include=["dropout"], min_elements=0):
        warnings.simplefilter("always")
        assert_same(torch.dropout(input, 0.5, True), expected)
        torch.dropout(input, 0.5, True)
    assert ["dropout gives other bits" in str(each.message) for each in caught] == [True]
    assert gems_dropout.stats()["dropout"] == gems_dropout.OpStats(0, {MISMATCH: 2}, 0)


@pytest.mark.gpu
def test_no_probe_runs_during_capture():
    input, graph = values(64), torch.cuda.CUDAGraph()
    with gems_dropout.use_gems(min_elements=0), torch.cuda.graph(graph):
        torch.dropout(input, 0.5, True)
    assert selfcheck.verdicts == {} and reasons() == {GRAPH_CAPTURE}


def test_the_check_command_fails_on_wrong_bits(monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "INTERPRETED", not ON_GPU)
    monkeypatch.setattr(check, "OPS", {"feature_dropout": OPS["feature_dropout"]})
    monkeypatch.setattr("gems_dropout.streams.stock._threshold", lambda *_: 2**20)
    assert cli.main(["check"]) == 1
    assert "feature_dropout         MISMATCH" in capsys.readouterr().out
