"""A pattern is found by what `forward` computes, and all else that `forward` does is honoured on each call."""

import copy
import functools
import importlib.util
import inspect
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gems_dropout
from fusing import assert_close_to, assert_faithful, patterns_run, seeded, sites, step, stock
from helpers import values

NORM, ACTIVATION, RESIDUAL, LINEAR = (
    "dropout, residual, norm",
    "activation, dropout",
    "dropout, residual",
    "dropout, linear",
)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.other, self.wide = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 200)
        self.dropout, self.norm, self.act = nn.Dropout(0.3), nn.LayerNorm(16), nn.GELU()
        self.dropouts = nn.ModuleDict({"first": nn.Dropout(0.2)})
        self.p, self.gain, self.flag = 0.4, 2.0, True

    @property
    def noise(self):
        return F.dropout(torch.ones_like(self.norm.weight))


def inputs():
    return values(6, 16), values(6, 16, seed=1)


def passing_on(function):
    @functools.wraps(function)
    def wrapper(self, *arguments, **keywords):
        return 3 * function(self, *arguments, **keywords)

    return wrapper


class Bert(Parts):
    def forward(self, x, r):
        x = self.dense(x)
        x = self.dropout(x)
        return self.norm(x + r)


class Functional(Parts):
    def forward(self, x, r):
        x = F.dropout(F.linear(x, self.dense.weight, self.dense.bias), p=self.p, training=self.training)
        return F.layer_norm(torch.add(r, x), (16,), self.norm.weight, eps=1e-3)


class AddsInPlace(Parts):
    def forward(self, x, r):
        hidden = self.dropout(self.dense(x))
        hidden += r
        return self.norm(hidden)


class KeepsTheSum(Parts):
    def forward(self, x, r):
        total = r + self.dropout(x)
        return self.norm(total), total


class ScalesTheResidual(Parts):
    def forward(self, x, r):
        x = self.dropout(x)
        scaled = r * self.gain
        return self.norm(scaled + x)


class HasHelpers(Parts):
    def forward(self, x, r):
        return self.norm(r + self.__branch(x)) * self.__branch(r)

    def __branch(self, x):
        return self.dropout(self.dense(x))


class Inherits(Bert):
    def forward(self, x, r):
        return super().forward(x, r) * self.gain


class Decorated(Parts):
    @passing_on
    def forward(self, x, r):
        """A docstring
        of two lines."""
        return self.dropout(x.relu()) * r


class Loops(Parts):
    def forward(self, x, r):
        for name in ["first", "first"]:
            dropout = self.dropouts[name]
            hidden = dropout(self.dense(x))
            x = x + hidden
        return x


class Adapts(Parts):
    def forward(self, x, r):
        return r + self.wide(F.linear(self.dropout(x), self.other.weight))[:, :16]


class Branches(Parts):
    def forward(self, x, r=None, *, extra=None):
        self.last_input = x
        x = self.dense(x) * self.gain
        if r is None or isinstance(r, list):
            return self.dropout(self.act(x))
        if extra is not None and self.flag:
            r = r + extra
        return self.norm(self.dropout(x) + r)


FOUND = {
    Bert: {NORM},
    Functional: {NORM},
    AddsInPlace: {NORM},
    KeepsTheSum: {RESIDUAL},
    ScalesTheResidual: {NORM},
    HasHelpers: {NORM},
    Inherits: {NORM},
    Decorated: {ACTIVATION},
    Loops: {RESIDUAL},
    Adapts: {LINEAR},
    Branches: {NORM, ACTIVATION},
}


@pytest.mark.parametrize("make", FOUND)
def test_a_users_own_block_is_found(make):
    assert patterns_run(assert_faithful(seeded(make), *inputs())) == FOUND[make]


class UsesItTwice(Parts):
    def forward(self, x, r):
        x = self.dropout(x)
        return (x + r) * x


class ReturnsIt(Parts):
    def forward(self, x, r):
        x = self.dropout(x)
        total = x + r
        return total, x


class DrawsInBetween(Parts):
    def forward(self, x, r):
        x = self.dropout(x)
        r = F.dropout(r, 0.1).sin()
        return x + r


class DrawsInTheResidual(Parts):
    def forward(self, x, r):
        return self.dropout(x) + self.noise * r


class DrawsFirstInTheStatement(Parts):
    def forward(self, x, r):
        x = self.dropout(x)
        return F.dropout(r, 0.1) * (x + r)


class ChangesTheInput(Parts):
    def forward(self, x, r):
        x = x * 2
        dropped = self.dropout(x)
        x.zero_()
        return dropped + r


class ChangesTheInputLater(Parts):
    def forward(self, x, r):
        x = x * 2
        x += self.other(self.dropout(x))
        return x


class AddsIntoTheResidual(Parts):
    def forward(self, x, r):
        total = seen = r * 1
        total += self.dropout(x)
        return seen


class ReadsItInTheNextTurn(Parts):
    def forward(self, x, r):
        hidden = x
        for _ in range(2):
            r = r * hidden
            hidden = self.dropout(x)
            r = r + hidden
        return r


class LeavesTheLoop(Parts):
    def forward(self, x, r):
        while True:
            hidden = self.dropout(x)
            r = r + hidden
            if self.flag:
                break
            hidden = x
        return r * hidden


class ClosesOverIt(Parts):
    def forward(self, x, r):
        def later():
            return hidden

        hidden = self.dropout(x)
        r = r + hidden
        return r * later()


class HandlesAnError(Parts):
    def forward(self, x, r):
        try:
            hidden = self.dropout(x)
            return hidden + r[99]
        except IndexError:
            return hidden


class MayNotAdd(Parts):
    def forward(self, x, r):
        hidden = self.dropout(x)
        return hidden + r if not self.flag else r


class ScalesTheSum(Parts):
    def forward(self, x, r):
        return torch.add(r, self.dropout(x), alpha=2)


class ReadsItsVariables(Parts):
    def forward(self, x, r):
        hidden = self.dropout(x)
        r = hidden + r
        return r * locals()["hidden"]


class TestsItsType(Parts):
    def forward(self, x, r):
        return (self.dropout(x) + r) * (type(self) is TestsItsType)


class IsTooWide(Parts):
    def forward(self, x, r):
        return self.wide(self.dropout(x))


LEFT_ALONE = [
    UsesItTwice,
    ReturnsIt,
    DrawsInBetween,
    DrawsInTheResidual,
    DrawsFirstInTheStatement,
    ChangesTheInput,
    ChangesTheInputLater,
    AddsIntoTheResidual,
    ReadsItInTheNextTurn,
    LeavesTheLoop,
    ClosesOverIt,
    HandlesAnError,
    MayNotAdd,
    ScalesTheSum,
    ReadsItsVariables,
    TestsItsType,
    IsTooWide,
]


@pytest.mark.parametrize("make", LEFT_ALONE)
def test_what_would_change_is_left_alone_with_a_reason(make):
    fused = assert_faithful(seeded(make), *inputs())
    assert type(fused) is make and sites(fused)[""].pattern is None and sites(fused)[""].reason


def test_a_child_whose_class_is_tested_keeps_it():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tested, self.named = Bert(), Bert()

        def forward(self, x, r):
            return self.tested(x, r) * (type(self.tested) is Bert) + len(type(self.named).__name__) * self.named(x, r)

    report = sites(assert_faithful(seeded(Parent), *inputs()))
    assert "exact class" in report["tested"].reason and report["named"].fused_calls == 1


def test_attributes_arguments_and_branches_count_on_each_call():
    model = seeded(Branches)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    assert vars(fused).keys() == vars(model).keys()
    calls = [lambda m, x, r: m(x), lambda m, x, r: m(x, [r]), lambda m, x, r: m(r=r, x=x, extra=r)]
    for changes in ({}, {"gain": -0.5}, {"flag": False}):
        for each in (model, fused):
            vars(each).update(changes)
        for call in calls:
            assert_close_to(*[step(each, *inputs(), call=call, backend=stock) for each in (fused, model)])
    assert type(fused.last_input) is torch.Tensor and sites(fused)[""].fused_calls == 9


def test_a_replaced_helper_is_called():
    model = seeded(HasHelpers)
    fused = gems_dropout.fuse(copy.deepcopy(model))
    for each in (model, fused):
        each._HasHelpers__branch = torch.sin
    assert_close_to(*[step(each, *inputs(), backend=stock) for each in (fused, model)])
    assert sites(fused)[""].unfused_calls == 1


@pytest.mark.parametrize(("owner", "reason"), [(Bert, "forward has been replaced"), (nn.LayerNorm, "LayerNorm")])
def test_a_forward_that_is_patched_later_is_called(monkeypatch, owner, reason):
    model, original = seeded(Bert), owner.forward
    fused = gems_dropout.fuse(copy.deepcopy(model))
    monkeypatch.setattr(owner, "forward", lambda *arguments: 2 * original(*arguments))
    assert_close_to(*[step(each, *inputs(), backend=stock) for each in (fused, model)])
    assert reason in sites(fused)[""].reason


def test_children_count_by_what_they_compute():
    class OwnDropout(nn.Module):
        rate = 0.2

        def forward(self, input):
            return F.dropout(input, self.rate, self.training)

    class ShiftedNorm(nn.LayerNorm):
        def forward(self, input):
            return super().forward(input) + 1

    class ShapelessNorm(nn.Module):
        def forward(self, input):
            return F.layer_norm(input, input.shape)

    model = seeded(Bert)
    model.norm = ShapelessNorm()
    assert patterns_run(assert_faithful(model, *inputs())) == {RESIDUAL}
    model.dropout, model.norm = OwnDropout(), seeded(ShiftedNorm, 16)
    assert patterns_run(assert_faithful(model, *inputs())) == {RESIDUAL}


SOURCE = """
import torch
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout, self.norm = torch.nn.Linear(16, 16), torch.nn.Dropout(0.3), torch.nn.LayerNorm(16)
        self.gain = 2.0
    def forward(self, x, r):
        x = self.dropout(self.dense(-x * self.gain)[:, :])
        x += r
        return {result}
"""


@pytest.mark.parametrize(
    ("result", "pattern"), [("2 * self.norm(x)", NORM), ("self.norm(x), x", RESIDUAL), ("x if r is None else r", None)]
)
def test_without_source_a_forward_is_fused_unless_it_can_branch(result, pattern):
    namespace = {}
    exec(SOURCE.format(result=result), namespace)
    model = seeded(namespace["Block"])
    fused = assert_faithful(model, *inputs())
    model.gain = fused.gain = 0.5
    assert_close_to(*[step(each, *inputs(), backend=stock) for each in (fused, model)])
    site = sites(fused)[""]
    assert (site.pattern, site.fused_calls) == (pattern, 2) if pattern else "source" in site.reason


@pytest.mark.parametrize("result", ["self.norm(x)", "self.norm(x) if self.gain else x"])
def test_a_file_that_was_edited_since_its_import_is_not_believed(tmp_path, result):
    file = tmp_path / "edited.py"
    file.write_text(SOURCE.format(result=result))
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(SOURCE.format(result=result).replace("-x * self.gain", "+x * self.gain"))
    assert_faithful(seeded(module.Block), *inputs())


def test_the_signature_and_a_tracebacks_lines_are_the_users_own():
    fused = gems_dropout.fuse(seeded(Branches))
    assert inspect.signature(fused.forward) == inspect.signature(Branches().forward)
    with pytest.raises(RuntimeError) as error:
        fused(values(6, 16), values(5, 16))
    assert "return self.norm(self.dropout(x) + r)" in [frame.line for frame in traceback.extract_tb(error.tb)]
