"""Every way in follows both revisions of stock's stream, whichever of them the running PyTorch has."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import gems_dropout
import reference
from fusing import patterns_run
from gems_dropout.rng.stock_stream import Revision
from gems_dropout.stock import selfcheck
from helpers import DEVICE, THREADS, assert_same, generator_at, served, values

# The revisions differ in the width of 8, and from the second visit on in that of 2.
pytestmark = pytest.mark.parametrize("columns", [40, 6], ids=["by 8", "by 2"])


@pytest.fixture(params=Revision)
def revision(request, monkeypatch):
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "probe", lambda kind: request.param)
    return request.param


def assert_follows(revision, columns, function):
    """`function` drops its input with p = 0.5, and does nothing else that shows."""
    input = values((17 * THREADS // columns) | 1, columns, dtype=torch.float16).abs().add(1).requires_grad_()
    keep, advance = reference.fused_keep(input, 0.5, reference.Gpu(5, 4, THREADS), packed=revision is Revision.PACKED)
    with generator_at(5, 4) as generator:
        output = function(input)
        assert generator.get_offset() == 4 + advance
        (grad,) = torch.autograd.grad(output, input, torch.ones_like(output))
    assert_same([output, grad], [input * keep * 2, keep.half() * 2])


def dropped(x):
    return F.dropout(x, 0.5)


def test_the_backend(backend, revision, columns):
    assert_follows(revision, columns, dropped)
    assert served() == 1


class Added(torch.nn.Module):
    def forward(self, x):
        zeros = torch.zeros_like(x)
        return F.dropout(x, 0.5) + zeros


class Activated(torch.nn.Module):
    def forward(self, x):
        return F.dropout(F.relu(x), 0.5)


class Projected(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.dropout, self.same = torch.nn.Dropout(0.5), torch.nn.Linear(columns, columns, bias=False)
        torch.nn.init.eye_(self.same.weight)

    def forward(self, x):
        return self.same(self.dropout(x))


@pytest.mark.once
@pytest.mark.parametrize("make", [lambda _: Added(), lambda _: Activated(), Projected], ids=["sum", "relu", "linear"])
def test_fuse(revision, columns, make):
    model = gems_dropout.fuse(make(columns).to(DEVICE, torch.float16))
    assert_follows(revision, columns, model)
    assert patterns_run(model)


@pytest.mark.once
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_code(compiler, revision, columns, is_checkpointed):
    function = (lambda x: checkpoint(dropped, x, use_reentrant=False)) if is_checkpointed else dropped
    with gems_dropout.use_gems(compiled=True):
        assert_follows(revision, columns, compiler(function, fullgraph=True))
    assert served() == 1
