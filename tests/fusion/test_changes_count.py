"""Whatever changes between two steps, the next gives the unfused result. Dynamo would miss most of these by itself."""

import contextvars
import copy
import functools
import gc
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import (
    assert_close_to,
    assert_faithful,
    counting_captures,
    fused_function,
    patterns_run,
    seeded,
    sites,
    step,
    stock,
)
from helpers import DEVICE, assert_same, values

INPUT = values(6, 8)
GAIN = 2.0
SETTING = contextvars.ContextVar("setting", default=1.5)


def scaled(x, factor=2):
    return x * factor


class Child(nn.Module):
    def forward(self, x):
        return self.method(x)

    def method(self, x):
        return x.sin()


class Block(nn.Module):
    def __init__(self, function=scaled):
        super().__init__()
        self.dense, self.dropout, self.norm = nn.Linear(8, 8), nn.Dropout(0.3), nn.LayerNorm(8)
        self.child, self.function = Child(), function
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(is_on=False))

    def forward(self, x):
        x = x.cos() if self.config.inner.is_on else self.function(self.child(x * GAIN))
        return self.norm(x + self.dropout(self.dense(x)))


def doubled(function):
    return lambda *arguments, **keywords: 2 * function(*arguments, **keywords)


def doubling(module, arguments, output):
    return 2 * output


def global_hook(patch):
    hooks = nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, doubling)


# Each with whether the block is fused afterwards.
OF_THE_PROCESS = {
    "a global hook": (global_hook, False),
    "a child's forward": (lambda patch: patch.setattr(Child, "forward", lambda self, x: -x), True),
    "a child's method": (lambda patch: patch.setattr(Child, "method", lambda self, x: -x), True),
    "a method's code": (lambda patch: patch.setattr(Child.method, "__code__", (lambda self, x: -x).__code__), True),
    "a class's call": (lambda patch: patch.setattr(Child, "__call__", lambda self, x: -x), True),
    "a default": (lambda patch: patch.setattr(scaled, "__defaults__", (5,)), True),
    "a global": (lambda patch: patch.setitem(globals(), "GAIN", 3.0), True),
    "F.linear": (lambda patch: patch.setattr(F, "linear", doubled(F.linear)), True),
    "F.layer_norm": (lambda patch: patch.setattr(F, "layer_norm", doubled(F.layer_norm)), True),
    "F.dropout": (lambda patch: patch.setattr(F, "dropout", doubled(F.dropout)), False),
    "torch.layer_norm": (lambda patch: patch.setattr(torch, "layer_norm", doubled(torch.layer_norm)), False),
    "Tensor.__add__": (lambda patch: patch.setattr(torch.Tensor, "__add__", lambda x, y: x - y), False),
}
OF_THE_MODEL = {
    "a hook": (lambda model: model.child.register_forward_hook(doubling), False),
    "a hook on the block": (lambda model: model.register_forward_hook(doubling), True),
    "a child's own forward": (lambda model: setattr(model.child, "forward", torch.neg), True),
    "a nested setting": (lambda model: setattr(model.config.inner, "is_on", True), True),
    "a frozen weight": (lambda model: model.dense.weight.requires_grad_(False), True),
    "new data": (lambda model: setattr(model.dense.weight, "data", values(8, 8).T), True),
    "a rate of 0": (lambda model: setattr(model.dropout, "p", 0.0), False),
    "a rate of 1": (lambda model: setattr(model.dropout, "p", 1.0), False),
    "a rate from NumPy": (lambda model: setattr(model.dropout, "p", np.float64(0.6)), True),
}


def assert_agree(fused, model, **options):
    assert_close_to(*[step(each, INPUT, backend=stock, **options) for each in (fused, model)])


@pytest.mark.parametrize("name", [*OF_THE_PROCESS, *OF_THE_MODEL])
def test_a_change_after_the_first_step(name):
    model = seeded(Block)
    fused, (change, stays_fused) = assert_faithful(model, INPUT), (OF_THE_PROCESS | OF_THE_MODEL)[name]
    with pytest.MonkeyPatch.context() as patch:
        for each in (patch,) if name in OF_THE_PROCESS else (fused, model):
            change(each)
        assert_agree(fused, model)
    assert sites(fused)[""].fused_calls == 1 + stays_fused


def test_once_a_hook_has_gone_the_first_graph_runs_again():
    fused = assert_faithful(seeded(Block), INPUT)
    with counting_captures() as captured:
        with fused.child.register_forward_hook(doubling):
            for _ in range(2):
                step(fused, INPUT)
        step(fused, INPUT)
    assert not captured and sites(fused)[""].fused_calls == 2


def test_tf32_counts_from_the_next_step_on(request):
    fused = assert_faithful(seeded(nn.Sequential, nn.Dropout(), nn.Linear(8, 4)), INPUT)
    request.getfixturevalue("tf32")
    step(fused, INPUT)
    assert "tf32 = True" in gems_dropout.fused_code(fused)


class Centring(torch.autograd.Function):
    """Its backward reads a global when it runs."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * GAIN


@functools.cache
def projection():
    return torch.randn(8, 8, device=DEVICE)


def within_a_setting(x):
    token = SETTING.set(4.0)
    try:
        x = x * SETTING.get()
    finally:
        SETTING.reset(token)
    return x * SETTING.get()


GENERATOR, COMPILED = torch.Generator(), torch.compile(scaled, backend="eager")
# Each with why the block runs its own code, if it does.
CALLED = {
    "NumPy's generator": (lambda x: x * torch.tensor(np.random.rand(8), dtype=x.dtype, device=DEVICE), "Dynamo cannot"),
    "Python's generator": (lambda x: x * random.uniform(1, 2), "Python's generator"),
    "a generator of its own": (
        lambda x: x * torch.rand((), generator=GENERATOR.manual_seed(1)),
        "of its own",
    ),
    "a checkpoint": (lambda x: checkpoint(F.dropout, x, use_reentrant=False), "effects are not known"),
    "a Function": (Centring.apply, "Centring, an autograd.Function"),
    "a cache": (lambda x: x @ projection(), "cache"),
    "compiled code": (lambda x: COMPILED(x), "compiled code"),
    "a shape that changes in place": (lambda x: (x * 1).t_().t(), "shape or storage in place"),
    "a setting that stays": (lambda x: SETTING.set(1.5) and x, "context variable"),
    "is_compiling": (lambda x: x * (2 if torch.compiler.is_compiling() else 3), None),
    "a setting": (within_a_setting, None),
    "a check": (lambda x: torch._check(len(x) > 1, lambda: f"{x}") or x, None),
}


@pytest.mark.parametrize("name", CALLED)
def test_what_dynamo_would_get_wrong_runs_as_it_is_written(name):
    (function, reason), outcomes = CALLED[name], []
    projection()
    for model in (fused := gems_dropout.fuse(seeded(Block, function)), seeded(Block, function)):
        random.seed(0), np.random.seed(0)
        outcomes.append([step(model, INPUT, backend=stock) for _ in range(2)])
    for pair in zip(*outcomes, strict=True):
        assert_close_to(*pair)
    assert reason in sites(fused)[""].reason if reason else patterns_run(fused)


def test_a_context_variable_is_read_on_each_call():
    model = seeded(Block, within_a_setting)
    fused = assert_faithful(model, INPUT)
    contextvars.copy_context().run(lambda: SETTING.set(7.0) and assert_agree(fused, model))
    assert sites(fused)[""].fused_calls == 2


def test_a_function_keeps_its_second_derivative_and_its_neighbours_are_fused():
    def penalty(model, x):
        return torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)[0].square()

    model = seeded(nn.Sequential, Block(Centring.apply), Block())
    assert sites(assert_faithful(model, INPUT, call=penalty))["1"].fused_calls == 1


def test_side_effects_happen_once_in_each_call():
    class Counts(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.last = x = super().forward(x)
            return x

    fused = gems_dropout.fuse(seeded(Counts))
    assert all(fused(INPUT) is fused.last and fused.calls == at + 1 for at in range(12))


def test_within_mc_dropout_its_own_code_runs_and_afterwards_a_graph():
    fused = gems_dropout.fuse(seeded(Block))
    with gems_dropout.nn.mc_dropout(copy.deepcopy(fused)):
        fused(INPUT)
    fused(INPUT)
    assert (sites(fused)[""].fused_calls, sites(fused)[""].unfused_calls) == (1, 1)


def test_a_warning_comes_in_each_call():
    def warns(x):
        warnings.warn("careful", category=FutureWarning, stacklevel=1)
        return x

    fused = gems_dropout.fuse(seeded(Block, warns))
    for _ in range(2):
        with pytest.warns(FutureWarning, match="careful"):
            fused(INPUT)
    with warnings.catch_warnings(), pytest.raises(FutureWarning):
        warnings.simplefilter("error")
        fused(INPUT)
    assert sites(fused)[""].fused_calls == 2


def test_a_new_class_at_the_address_of_a_dead_one():
    class Doubles:
        pass

    model = fused_function(lambda x, kind: F.dropout(x * 0) + x * (2 if isinstance(kind, Doubles) else 3))
    model(input := values(4, 8), (kind := type("Kind", (), {}))())
    address = id(kind)
    del kind
    gc.collect()
    # The allocator all but surely gives it to one of these.
    kind = max([type("Kind", (Doubles,), {}) for _ in range(2000)], key=lambda each: id(each) == address)
    assert_same(model(input, kind()), input * 2)
    assert patterns_run(model)
