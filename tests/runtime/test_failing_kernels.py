"""A kernel that cannot be compiled or loaded ends no run: stock or the formula takes over, with the same mask."""

import collections
import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import seeded
from gems_dropout import functional, ops
from gems_dropout.runtime.compiling import driver_parameters
from gems_dropout.runtime.reasons import KERNEL_FAILED
from gems_dropout.runtime.replayers import loaded_plan
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.runtime.targets import target
from gems_dropout.stock import selfcheck
from helpers import ON_GPU, assert_same, generator_at, leaf, output_of, reasons, rng_state, values

WIDTH = 40


class OutOfResources(Exception):
    pass


class Failures:
    """While `is_on`, no kernel loads."""

    def __init__(self, load):
        self.load, self.is_on, self.tries = load, False, collections.Counter()

    def __call__(self, launch, *rest):
        if not self.is_on:
            return self.load(launch, *rest)
        self.tries[driver_parameters(launch).variant] += 1
        raise OutOfResources("shared memory")


@pytest.fixture
def failures(monkeypatch):
    planted = Failures(target.load)
    monkeypatch.setattr(target, "load", planted)
    monkeypatch.setattr(loaded_plan, "failed_variants", set())
    monkeypatch.setattr(loaded_plan, "_warned_of", set())
    monkeypatch.setattr(selfcheck, "verdicts", dict(selfcheck.verdicts))
    return planted


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.down, self.norm = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(0.3)


class Normed(Block):
    def forward(self, x):
        return self.norm(self.dropout(self.dense(x)) + x)


class Activated(Block):
    def forward(self, x):
        return self.dropout(F.gelu(self.dense(x)))


class Attending(Block):
    def forward(self, x):
        return self.dropout((x * 0.5).softmax(-1)) @ self.dense.weight


class Projected(Block):
    def forward(self, x):
        return self.down(self.dropout(x))


def served_by(function, **options):
    def call(x):
        with gems_dropout.use_gems(min_elements=0, **options):
            return function(x)

    return call


def recomputing(drop):
    def call(x):
        with gems_dropout.recompute_outputs():
            return drop(x.softmax(-1)).square()

    return call


def squared(x):
    return F.dropout(x, 0.3).square()


def compiled(function):
    return served_by(torch.compile(function, fullgraph=True), compiled=True)


ON_STOCKS_STREAM = {
    "backend": lambda: served_by(lambda x: F.dropout(x, 0.3)),
    "backend, in place": lambda: served_by(lambda x: F.dropout(x * 1, 0.3, inplace=True)),
    "backend, alpha": lambda: served_by(lambda x: F.alpha_dropout(x, 0.3, True)),
    "backend, features": lambda: served_by(lambda x: F.dropout1d(x, 0.3)),
    "backend, with a mask": lambda: served_by(lambda x: torch.native_dropout(x, 0.3, True)[0]),
    "backend, recomputed": lambda: served_by(recomputing(lambda x: F.dropout(x, 0.3))),
    "launcher": lambda: lambda x: ops.dropout(x, 0.3)[0],
    "launcher, in place": lambda: lambda x: ops.dropout_(x * 1, 0.3),
    "fuse, norm": lambda: gems_dropout.fuse(seeded(Normed)),
    "fuse, activation": lambda: gems_dropout.fuse(seeded(Activated)),
    "fuse, attention": lambda: gems_dropout.fuse(seeded(Attending)),
    "fuse, linear": lambda: gems_dropout.fuse(seeded(Projected)),
    "compiled": lambda: compiled(squared),
    "compiled checkpoint": lambda: compiled(lambda x: checkpoint(squared, x, use_reentrant=False)),
}
EXPLICIT = {
    "dropout": lambda: lambda x: functional.dropout(x, 0.3),
    "in place": lambda: lambda x: functional.dropout(x * 1, 0.3, inplace=True),
    "recomputed": lambda: recomputing(lambda x: functional.dropout(x, 0.3)),
    "keep_mask": lambda: lambda x: x * functional.keep_mask(x.shape, 0.3, 7, device=x.device),
    "fused_dropout": lambda: lambda x: functional.fused_dropout(x, 0.3, bias=x[0, 0], activation="gelu", residual=x),
    "dropout_add_norm": lambda: lambda x: functional.dropout_add_norm(x, x, x[0, 0], x[0, 1], 0.3),
    "dropout_linear": lambda: lambda x: functional.dropout_linear(x, x[0], x[0, :, 0], 0.3),
    "softmax_dropout_matmul": lambda: lambda x: functional.softmax_dropout_matmul(x, x.mT, 0.3, bias=x[0, 0]),
}
WAYS = ON_STOCKS_STREAM | EXPLICIT
NOTHING_NEW_IN_BACKWARD = ["keep_mask", "compiled", "compiled checkpoint", "backend, with a mask"]


def step(function, before_backward=lambda: None):
    input = leaf(3, 8, WIDTH)
    torch.manual_seed(2)
    with generator_at(2) as generator:
        output = function(input)
        before_backward()
        (grad,) = torch.autograd.grad(output, input, values(*output.shape, seed=1))
        return output, grad, generator.get_offset(), rng_state()


def assert_told_once(failures, warned, function):
    (warning,) = [each for each in warned if KERNEL_FAILED in str(each.message)]
    assert "OutOfResources: shared memory" in str(warning.message)
    assert set(failures.tries.values()) == {1}
    report = gems_dropout.fusion_report(function) if isinstance(function, nn.Module) else ()
    assert KERNEL_FAILED in reasons() or KERNEL_FAILED in str(report)


def assert_alike(actual, expected):
    torch.testing.assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert_same(actual[2:], expected[2:])


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("is_first_use", [False, True], ids=["later", "first use"])
@pytest.mark.parametrize("way", WAYS)
def test_in_forward(failures, warned, way, is_first_use):
    expected = step(WAYS[way]())
    forget_plans()
    if is_first_use:
        selfcheck.verdicts.clear()
        torch.compiler.reset()
    failures.is_on, function = True, WAYS[way]()
    for _ in range(2):
        actual = step(function)
        if ON_GPU or way in EXPLICIT:  # A CPU's own dropout follows another stream.
            assert_alike(actual, expected)
        forget_plans()
    assert_told_once(failures, warned, function)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("way", [way for way in WAYS if way not in NOTHING_NEW_IN_BACKWARD])
def test_in_backward(failures, warned, way):
    function = WAYS[way]()
    expected = step(function)
    forget_plans()
    assert_alike(step(function, functools.partial(setattr, failures, "is_on", True)), expected)
    assert_told_once(failures, warned, function)


WITHOUT_A_COMPILER = """
import copy, torch, gems_dropout
from torch import nn

def step(model):
    torch.manual_seed(1)
    x = torch.randn(2**15, 512, device="cuda", requires_grad=True)
    output = model(x)
    return output, *torch.autograd.grad(output.square().sum(), x), torch.cuda.get_rng_state()

model = nn.Sequential(nn.Dropout(), nn.Linear(512, 512), nn.GELU(), nn.Dropout(), nn.AlphaDropout()).cuda()
expected = step(model)
gems_dropout.enable()
for each in (model, gems_dropout.fuse(copy.deepcopy(model))):
    assert all(map(torch.equal, step(each), expected))
x = torch.randn(64, 64)
assert torch.equal(*[gems_dropout.functional.dropout(each, key=3).cpu() for each in (x, x.cuda())])
print(gems_dropout.stats()["dropout"])
"""


@pytest.mark.gpu
@pytest.mark.once
def test_with_an_empty_path(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(WITHOUT_A_COMPILER)
    caches = {name: str(tmp_path / name) for name in ("TRITON_CACHE_DIR", "GEMS_DROPOUT_CACHE")}
    assert KERNEL_FAILED in output_of(script, env={"PATH": "", "CC": None, "CXX": None, **caches})
