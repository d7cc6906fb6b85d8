import warnings

import numpy as np
import pytest
import torch

import gems_dropout
import reference
from gems_dropout import cli
from gems_dropout.commands import check
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.runtime.reasons import GRAPH_CAPTURE, MISMATCH, POSTPONED
from gems_dropout.runtime.targets import target
from gems_dropout.stock import attention_probes, probes, selfcheck
from gems_dropout.stock.table import OPS
from helpers import (
    DEVICE,
    DTYPES,
    ON_GPU,
    THREADS,
    assert_same,
    generator_at,
    leaf,
    output_of,
    reasons,
    rng_state,
    saved_by,
    served,
    set_rng_state,
    values,
)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "_warned", set())
    selfcheck._calls_unchecked.clear()


@pytest.fixture
def other_pytorch(monkeypatch):
    """Replaces stock's `dropout` and `native_dropout`, as the probes see them. Gives the sizes of those."""
    sizes, threads = [], THREADS if ON_GPU else probes.RECORDED_THREADS
    if not ON_GPU:  # a chip so small that the interpreter's probes fill it, as a GPU's do
        chip = target.own_chip(DEVICE)._replace(multiprocessors=1, threads_per_multiprocessor=threads)
        monkeypatch.setattr(target, "own_chip", lambda device: chip)

    def install(*, packed=False, seed_error=0, extra_advance=0, vector_bytes=16, rounds_p=True):
        def call(generator, arguments):
            input, p, _ = arguments
            gpu = reference.Gpu(generator.initial_seed() + seed_error, generator.get_offset(), threads)
            keep, advance = reference.fused_keep(input, 1 - p, gpu, packed=packed, vector_bytes=vector_bytes)
            generator.set_offset(gpu.offset + advance + extra_advance)
            sizes.append(input.numel())
            q = float(np.float32(1 - p)) if rounds_p and input.dtype != torch.float64 else 1 - p
            return (reference.wide(input) * keep * (1 / q)).to(input.dtype), keep

        def fingerprint(kind):
            return probes.fingerprint(kind, lambda *given: call(*given)[: 1 if kind.op.name == "dropout" else 2])

        monkeypatch.setattr(probes, "stock_fingerprint", fingerprint)
        return sizes

    return install


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("count", [4096, 4098])
def test_the_matching_revision_is_found_once_and_used(backend, other_pytorch, packed, count):
    sizes, input = other_pytorch(packed=packed), values(count, dtype=torch.float16)
    with generator_at(11, 8) as generator:
        for _ in range(2):
            gpu = reference.Gpu(11, generator.get_offset(), THREADS)
            keep, advance = reference.fused_keep(input, 0.5, gpu, packed=packed)
            output = torch.dropout(input, 0.5, True)
            assert_same((output, generator.get_offset()), (input * keep * 2, gpu.offset + advance))
    assert list(selfcheck.verdicts.values()) == [Revision.PACKED if packed else Revision.BLOCK_PER_VISIT]
    assert len(sizes) == 2


@pytest.mark.parametrize(
    ("dtype", "fault"),
    [
        (torch.float32, {"seed_error": 2**32}),
        (torch.float32, {"extra_advance": 4}),
        (torch.float64, {"vector_bytes": 32}),
        (torch.float16, {"vector_bytes": 8}),
        *[(dtype, {"rounds_p": False}) for dtype in DTYPES[:3]],
    ],
    ids=str,
)
def test_each_wrong_variant_goes_to_stock_with_one_warning(other_pytorch, dtype, fault):
    other_pytorch(**fault)
    input, state = values(64, dtype=dtype), rng_state()
    expected = torch.dropout(input, 0.5, True)
    set_rng_state(state)
    with warnings.catch_warnings(record=True) as caught, gems_dropout.use_gems(include=["dropout"], min_elements=0):
        warnings.simplefilter("always")
        assert_same(torch.dropout(input, 0.5, True), expected)
        torch.dropout(input, 0.5, True)
    assert ["dropout gives other bits" in str(each.message) for each in caught] == [True]
    assert gems_dropout.stats()["dropout"] == gems_dropout.OpStats(0, {MISMATCH: 2}, 0)


def test_the_caller_sees_nothing_of_a_probe(backend):
    with generator_at(3) as generator:
        assert saved_by(lambda: torch.alpha_dropout(leaf(64), 0.5, True)) == []
    assert len(selfcheck.verdicts) == served() == 1 and not reasons() and generator.get_offset() == 4


def test_without_memory_the_call_succeeds_and_tries_grow_rarer(backend, monkeypatch):
    def exhausted(kind):
        tries.append(kind)
        raise torch.OutOfMemoryError("no room")

    tries, input = [], values(64)
    with monkeypatch.context() as patch:
        patch.setattr(probes, "stock_fingerprint", exhausted)
        assert all((torch.dropout(input, 0.5, True) == 0).any() for _ in range(15))
    assert len(tries) == 4 and reasons() == {POSTPONED} and not served()
    torch.dropout(input, 0.5, True)
    assert served() == 1


@pytest.mark.gpu
def test_a_first_call_on_a_full_gpu():
    program = """
import torch, gems_dropout
gems_dropout.enable(min_elements=0)
x = torch.ones(64, device="cuda")
torch.cuda.set_per_process_memory_fraction(2**22 / torch.cuda.mem_get_info()[1])
torch.dropout(x, 0.5, True)
torch.cuda.set_per_process_memory_fraction(1.0)
torch.dropout(x, 0.5, True)
print(gems_dropout.stats()["dropout"].triton_calls, *gems_dropout.stats()["dropout"].stock_calls)
"""
    assert output_of("-c", program) == f"1 {POSTPONED}\n"


@pytest.mark.native
def test_a_native_replayer_with_wrong_bits_is_retired():
    program = """
import warnings, torch, gems_dropout
from gems_dropout.stock import selfcheck
gems_dropout.enable(min_elements=0)
selfcheck._replay._native = lambda *call: torch.zeros(1)
with warnings.catch_warnings(record=True) as caught:
    for _ in range(2):
        torch.dropout(torch.ones(64, device=gems_dropout.device), 0.5, True)
served = gems_dropout.stats()["dropout"].triton_calls
print(gems_dropout.runtime.is_native(), served, *(each.message for each in caught))
"""
    output = output_of("-c", program)
    assert output.startswith("False 2 ") and output.count("failed the self-check for dropout float32") == 1


@pytest.mark.gpu
def test_no_probe_runs_during_capture():
    input, graph = values(64), torch.cuda.CUDAGraph()
    with gems_dropout.use_gems(min_elements=0):
        with torch.cuda.graph(graph):
            torch.dropout(input, 0.5, True)
        assert selfcheck.verdicts == {} and reasons() == {GRAPH_CAPTURE}
        torch.dropout(input, 0.5, True)
    assert served() == 1


def test_every_kind_is_recorded():
    names = [kind.name for op in OPS.values() for kind in probes.kinds_of(op, DEVICE)]
    assert list(probes.recorded()["fingerprints"]) == names + [each.name for each in attention_probes.kinds_on(DEVICE)]


def test_the_check_command_fails_on_wrong_bits(monkeypatch, capsys):
    monkeypatch.setattr(check, "OPS", {"feature_dropout": OPS["feature_dropout"]})
    monkeypatch.setattr("gems_dropout.rng.stock_stream._threshold", lambda *_: 2**20)
    assert cli.main(["check"]) == 1
    assert "feature_dropout         MISMATCH" in capsys.readouterr().out
