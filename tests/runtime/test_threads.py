"""No two calls get one offset, whichever thread makes them and whichever replayer runs them."""

import concurrent.futures
import contextlib
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import assert_close_to, seeded, step, stock
from gems_dropout import functional
from gems_dropout.runtime import generator, philox_backend_seed_offset
from gems_dropout.runtime.generator import has_other_threads
from gems_dropout.runtime.reasons import OTHER_THREADS
from helpers import DEVICE, IS_NATIVE, assert_like_stock, assert_same, generator_at, output_of, reasons, served, values

python_replayer = pytest.mark.skipif(IS_NATIVE, reason="the native replayer reserves in one step")


@pytest.fixture
def other_threads(monkeypatch):
    """A list, while which is not empty there seem to be some, on a PyTorch without `philox_state`."""
    threads = ["one"]
    monkeypatch.setattr(generator, "PYTHON_TAKES_TWO_STEPS", True)
    monkeypatch.setattr(generator, "has_other_threads", lambda: bool(threads))
    return threads


@contextlib.contextmanager
def quick_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.gpu
@pytest.mark.parametrize("other", ["torch.rand", "explicit"])
def test_no_reservation_is_lost_to_another_thread(backend, monkeypatch, other):
    monkeypatch.setattr(generator, "has_other_threads", has_other_threads)
    input, calls = torch.ones(256, device=DEVICE), 6000
    rival = {"torch.rand": lambda: torch.rand_like(input), "explicit": lambda: functional.dropout(input)}[other]
    with quick_switching(), generator_at(1) as source, concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [lambda: torch.dropout(input, 0.5, True), rival]
        masks, _ = pool.map(lambda job: torch.stack([job() for _ in range(calls)]), jobs)
    assert (source.get_offset(), len(masks.unique(dim=0))) == (8 * calls, calls)
    is_safe = IS_NATIVE or hasattr(torch.Generator, "philox_state")
    assert (served(), reasons()) == ((calls, set()) if is_safe else (0, {OTHER_THREADS}))


@pytest.mark.once
def test_any_other_thread_counts_except_one_that_waits_for_our_backward():
    program = """
import _thread, threading, torch, gems_dropout
from gems_dropout.runtime.generator import has_other_threads
def in_backward():
    x = torch.ones(1, device=gems_dropout.device, requires_grad=True)
    x.register_hook(lambda grad: print(has_other_threads()))
    x.backward()
print(has_other_threads()); in_backward()
started = threading.Event()
_thread.start_new_thread(lambda: (started.set(), threading.Event().wait()), ())
started.wait()
print(has_other_threads()); in_backward()
"""
    assert output_of("-c", program).split() == ["False", "False", "True", "True"]


@python_replayer
def test_the_backend_hands_back_while_there_are_other_threads(other_threads):
    assert_like_stock(lambda dropout: dropout(values(64), 0.3, True), reason=OTHER_THREADS)
    other_threads.clear()
    assert_like_stock(lambda dropout: dropout(values(64), 0.3, True))


@pytest.mark.native
def test_the_native_replayer_goes_on_serving(other_threads):
    assert_like_stock(lambda dropout: dropout(values(64), 0.3, True))


@python_replayer
def test_a_reservation_by_hand_is_refused_and_names_the_cure(other_threads):
    with generator_at(1) as source:
        with pytest.raises(RuntimeError, match="native replayer"):
            philox_backend_seed_offset(4)
        assert source.get_offset() == 0


@pytest.mark.gpu
def test_the_explicit_api_draws_the_same_keys(other_threads):
    results = []
    for _ in range(2):
        with generator_at(1) as source:
            results.append([functional.dropout(values(64)), functional.fused_dropout(values(64)), source.get_offset()])
        other_threads.clear()
    assert_same(*results)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = torch.nn.Linear(32, 32), torch.nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(F.dropout(self.dense(x), 0.3, self.training) + x)


@pytest.mark.gpu
@pytest.mark.parametrize("at_first", [[], ["one"]], ids=["one starts", "one ends"])
def test_a_checkpoint_recomputes_the_way_its_forward_went(other_threads, at_first):
    def call(model, x):
        other_threads[:] = at_first
        output = checkpoint(model, x, use_reentrant=False)
        other_threads[:] = [] if at_first else ["one"]
        return output

    models = gems_dropout.fuse(seeded(Block)), seeded(Block)
    assert_close_to(*[step(model, values(8, 32), call=call, backend=stock) for model in models])
    (site,) = gems_dropout.fusion_report(models[0])
    assert bool(site.fused_calls) == (not at_first or IS_NATIVE)
