"""A dropout that ends a child joins its parent's sum, and nobody else can tell."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gems_dropout
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import assert_same, parents_of, values
from stochastic_depth import timms

WIDTH = 16
INPUT = values(4, 3, WIDTH)


class Ends(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.dense(x))


class EndsATuple(Ends):
    def forward(self, x, gain=1.0):
        weights = x.softmax(-1) * gain
        x = self.drop(self.dense(weights))
        return x, weights


def forwarding(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords, gain=2.0)

    return wrapper


def meddling(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        first, second = function(*arguments, **keywords)
        return first.sin(), second

    return wrapper


class Decorated(Ends):
    forward = forwarding(EndsATuple.forward)


class Meddled(Ends):
    forward = meddling(EndsATuple.forward)


class HandsOn(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) if x.dim() > 9 else self.last(x)

    def last(self, x):
        return self.inner(x.cos())


class HandsOnAlways(HandsOn):
    def forward(self, x):
        return self.last(x * 2)


class Adds(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child, self.skip = child, nn.Identity()

    def forward(self, x):
        return x + self.skip(self.child(x))


class Unpacks(Adds):
    def forward(self, x):
        hidden, weights = self.child(x)
        return (hidden + x) * weights


class Indexes(Adds):
    def forward(self, x):
        return x + self.child(x)[0]


class AddsWhatItUnpacks(Adds):
    def forward(self, x):
        hidden, x = self.child(x)
        return hidden + x


class ReadsItAgain(Adds):
    def forward(self, x):
        hidden, _ = self.child(x)
        return (hidden + x) * hidden


class Loops(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.ModuleList([Ends(), HandsOnAlways(Ends())]) for _ in range(2))

    def forward(self, x):
        for first, second in self.layers:
            x = first(x) + x
            x = second(x) + x
        return x


def mlp(*last):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH), *last)


JOINED = {
    "a child": lambda: Adds(Ends()),
    "a Sequential": lambda: Adds(mlp(nn.Dropout(0.3))),
    "a Sequential's last": lambda: Adds(nn.Sequential(nn.Tanh(), Ends())),
    "a grandchild": lambda: Adds(HandsOnAlways(Ends())),
    "a loop": Loops,
    "a tuple": lambda: Unpacks(EndsATuple()),
    "an item": lambda: Indexes(HandsOnAlways(EndsATuple())),
    "a decorator": lambda: Unpacks(Decorated()),
    "a drop path": lambda: Adds(nn.Sequential(nn.Tanh(), timms(0.5))),
}
APART = {
    "a decorator that sees the result": lambda: Unpacks(Meddled()),
    "a residual from the tuple": lambda: AddsWhatItUnpacks(EndsATuple()),
    "a second use": lambda: ReadsItAgain(EndsATuple()),
    "a call that is not the last statement": lambda: Adds(HandsOn(Ends())),
}


@pytest.mark.parametrize("case", JOINED)
def test_the_sum_joins(case):
    fused = assert_faithful(seeded(JOINED[case]), INPUT)
    assert sites(fused)[""].pattern.endswith(", residual") and patterns_run(fused)
    assert all(site.pattern for site in sites(fused).values()), (
        "a dropout that has joined is no longer listed as unfused"
    )


@pytest.mark.parametrize("case", APART)
def test_the_sum_stays_apart(launches, case):
    fused = assert_faithful(seeded(APART[case]), INPUT)
    assert "fused_dropout_kernel" not in launches and not any(site.pattern for site in sites(fused).values())


@pytest.mark.parametrize("case", ["a child", "a Sequential"])
def test_the_childs_linear_gets_its_biass_gradient_from_the_kernel(case):
    fused = gems_dropout.fuse(seeded(JOINED[case]))
    parents = [getattr(node, "variable", None) for node in parents_of(fused(INPUT))]
    assert any(each is [*fused.parameters()][-1] for each in parents)


def hook(model, seen):
    model.child.register_forward_hook(lambda module, arguments, output: seen.append(output))


def hook_all(model, seen):
    model.child.dense.register_forward_hook(lambda *_: None)
    model.skip.register_forward_hook(lambda module, arguments, output: seen.append(output))


def wrap(model, seen):
    forward = model.child.forward
    model.child.forward = lambda x: seen.append(forward(x)) or seen[-1]


def compile_it(model, seen):
    model.child.compile(backend="eager")


def replace(model, seen):
    model.child = nn.Tanh()


def replace_by_a_function(model, seen):
    del model.child
    model.child = torch.sin


def replace_identity(model, seen):
    model.skip = nn.Dropout(0.1)


def lengthen(model, seen):
    model.child.append(nn.Tanh())


@pytest.mark.parametrize(
    ("case", "change", "reason"),
    [
        ("a child", hook, "Ends is hooked"),
        ("a child", hook_all, "Identity is hooked"),
        ("a child", wrap, "Ends is hooked"),
        ("a child", compile_it, "Ends is hooked"),
        ("a child", replace, "has not been fused"),
        ("a child", replace_by_a_function, "hooked"),
        ("a child", replace_identity, "children have changed"),
        ("a child", lambda model, seen: model.child.eval(), "nothing was dropped"),
        ("a Sequential", lengthen, "children have changed"),
    ],
)
def test_a_child_that_others_can_see_into_is_called_as_it_is(compiler, case, change, reason):
    models, seen = (gems_dropout.fuse(seeded(JOINED[case])), seeded(JOINED[case])), ([], [])
    for model, notes in zip(models, seen, strict=True):
        change(model, notes)
    assert_close_to(*[step(each, INPUT, backend=stock) for each in models])
    assert_same(*seen)
    assert reason in sites(models[0])[""].reason and not sites(models[0])[""].fused_calls


def test_an_excluded_child_runs_its_own_code(launches):
    fused = gems_dropout.fuse(seeded(JOINED["a child"]), exclude=["child"])
    assert_close_to(*[step(each, INPUT, backend=stock) for each in (fused, seeded(JOINED["a child"]))])
    assert "fused_dropout_kernel" not in launches and "excluded" in sites(fused)[""].reason


def test_a_child_that_now_gives_a_tuple_fails_as_it_would_unfused():
    fused = gems_dropout.fuse(seeded(JOINED["a child"]))
    fused.child = gems_dropout.fuse(seeded(EndsATuple))
    with pytest.raises(TypeError, match="unsupported operand"):
        fused(INPUT)


def test_the_child_alone_still_gives_its_dropped_result():
    model = seeded(JOINED["a Sequential"])
    fused = gems_dropout.fuse(copy.deepcopy(model))
    assert_close_to(*[step(each.child, INPUT, backend=stock) for each in (fused, model)])


def test_a_pickle_joins_again():
    fused = pickle.loads(pickle.dumps(gems_dropout.fuse(seeded(JOINED["a grandchild"]))))
    assert_close_to(*[step(each, INPUT, backend=stock) for each in (fused, seeded(JOINED["a grandchild"]))])
    assert patterns_run(fused) == {"dropout, residual"} and [*sites(fused)] == [""]


@pytest.mark.parametrize("is_hooked_in_forward", [False, True])
def test_a_checkpoint_crosses_as_its_forward_did(is_hooked_in_forward):
    def call(model, x):
        add_hook = functools.partial(model.child.register_forward_hook, lambda *_: None)
        handle = add_hook() if is_hooked_in_forward else None
        output = checkpoint(lambda x: model(x).sin(), x, use_reentrant=False)
        handle.remove() if handle else add_hook()
        return output

    def gradients(model):
        torch.manual_seed(0)
        with stock():
            return torch.autograd.grad(call(model, INPUT).sum(), [*model.parameters()])

    make = JOINED["a Sequential"]
    torch.testing.assert_close(gradients(gems_dropout.fuse(seeded(make))), gradients(seeded(make)))
