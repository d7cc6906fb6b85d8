"""An operand is evaluated ahead of its turn only if that runs nobody's code."""

import collections
import types

import pytest
import torch
from torch import nn

from gems_dropout.fusion.guards.inert import Unsure, at_hand, attribute, computed
from helpers import assert_same, leaf


class Plain(nn.BatchNorm1d):
    rate = 0.5


class Computed(nn.Module):
    rate = property(lambda self: pytest.fail("it ran"))


class Forwarding(nn.Module):
    def __getattr__(self, name):
        pytest.fail("it ran")


class Intercepting:
    def __getattribute__(self, name):
        pytest.fail("it ran")


class Subclass(torch.Tensor):
    pass


def test_plain_attributes_are_read():
    module = Plain(2)
    module.child = nn.Tanh()
    for name in ("rate", "eps", "weight", "running_mean", "child"):
        assert attribute(module, name) is getattr(module, name)
    assert attribute(module, "forward") == module.forward and attribute(module.weight, "shape") == (2,)
    assert attribute(torch, "relu") is torch.relu and attribute(types.SimpleNamespace(a=3), "a") == 3


@pytest.mark.parametrize("make", [Computed, Forwarding, Intercepting, nn.Module, object, lambda: Plain])
def test_other_attributes_are_not(make):
    with pytest.raises(Unsure):
        attribute(make(), "rate")


def test_in_its_turn_any_attribute_is_read():
    module = nn.utils.parametrize.register_parametrization(nn.Linear(2, 2), "bias", nn.Tanh())
    assert_same(attribute(module, "bias", is_its_turn=True), module.bias)
    with pytest.raises(AttributeError, match="has no attribute 'rate'"):
        attribute(module, "rate", is_its_turn=True)


def test_arithmetic_on_tensors_waits_and_other_arithmetic_does_not():
    x = leaf(4, 3)
    deferred = computed("mul", computed("getitem", x, (slice(1, None), ...)), computed("neg", 2))
    assert_same(deferred.result(), x[1:] * -2)
    assert at_hand(computed("getitem", [x, 1], 0)) is x and computed("getitem", x.shape, slice(1, None)) == (3,)
    with pytest.raises(Unsure):
        at_hand(deferred)


UNSURE = {
    "a subclass": lambda x: computed("add", x, x.as_subclass(Subclass)),
    "its attribute": lambda x: attribute(x.as_subclass(Subclass), "shape"),
    "a dict that fills itself": lambda x: computed("getitem", collections.defaultdict(int), "key"),
    "a list of parameters": lambda x: computed("getitem", nn.ParameterList([x]), 0),
    "an error": lambda x: computed("truediv", 1, 0),
    "a later error": lambda x: computed("add", x, x.t()).result(),
}


@pytest.mark.parametrize("name", UNSURE)
def test_what_is_left_to_the_modules_own_code(name):
    with pytest.raises(Unsure):
        UNSURE[name](leaf(4, 3))
