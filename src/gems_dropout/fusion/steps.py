"""What a call does to its input, as one of the few steps that the patterns are made of.

A module counts by the function that its `forward` calls, so its class may be anybody's.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn import Module

from gems_dropout.fusion.reading import source
from gems_dropout.ops.fused.fused_dropout.activation_constants import LEAK
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES, is_only_forward

MAX_CLASSES = 1024


class DropoutStep(NamedTuple):
    p: Any = 0.5
    training: object = True
    inplace: object = False


class LinearStep(NamedTuple):
    weight: Any
    bias: Any = None


class ActivationStep(NamedTuple):
    name: str
    inplace: object = False


class AddStep(NamedTuple):
    residual: Any
    is_residual_first: bool = False  # The first operand decides the sum's strides.
    inplace: bool = False


class NormStep(NamedTuple):
    centred: bool
    shape: object
    weight: Any
    bias: Any
    eps: Any


class IdentityStep(NamedTuple):
    pass


Step = DropoutStep | LinearStep | ActivationStep | AddStep | NormStep | IdentityStep


def relu_method(input: torch.Tensor) -> torch.Tensor:
    return input.relu()


def _identity(input: object) -> object:
    return input


# Each takes its function's arguments after the input, and gives None for settings that no kernel has.
_STEPS: dict[object, Callable[..., Step | None]] = {
    F.dropout: DropoutStep,
    torch.dropout: lambda p, train: DropoutStep(p, train),
    F.linear: LinearStep,
    **dict.fromkeys([F.relu, torch.relu, relu_method], lambda inplace=False: ActivationStep("relu", inplace)),
    F.silu: lambda inplace=False: ActivationStep("silu", inplace),
    F.gelu: lambda approximate="none": {"none": ActivationStep("gelu"), "tanh": ActivationStep("gelu_tanh")}.get(
        approximate
    ),
    F.leaky_relu: lambda negative_slope=LEAK, inplace=False: (
        ActivationStep("leaky_relu", inplace) if negative_slope == LEAK else None
    ),
    **dict.fromkeys([operator.add, torch.add], lambda other: AddStep(other)),
    operator.iadd: lambda other: AddStep(other, inplace=True),
    F.layer_norm: lambda normalized_shape, weight=None, bias=None, eps=1e-5: NormStep(
        True, normalized_shape, weight, bias, eps
    ),
    F.rms_norm: lambda normalized_shape, weight=None, eps=None: NormStep(False, normalized_shape, weight, None, eps),
    _identity: IdentityStep,
}


def _is_plain_read(node: ast.AST, owner: type, module: str, input: str) -> bool:
    """A constant, a global or an attribute, and not one that runs code as a parametrised weight does."""
    if not isinstance(node, ast.Attribute):
        return isinstance(node, ast.Constant) or (isinstance(node, ast.Name) and node.id != input)
    if isinstance(node.value, ast.Name) and node.value.id == module:
        return not isinstance(getattr(owner, node.attr, None), property)
    return _is_plain_read(node.value, owner, module, input) and not ast.unparse(node).startswith(f"{module}.")


@functools.lru_cache(maxsize=MAX_CLASSES)
def _call_reader(owner: type, forward: Any, call: object) -> Callable[[Module], tuple] | None:
    """If `forward` just returns a function of its input, this gives a module's function and its other arguments."""
    try:
        tree = source.tree_of(forward)
    except source.Unreadable:
        return None
    names = [each.arg for each in tree.args.args]
    if call is not Module.__call__ or len(names) != 2 or forward.__code__.co_nlocals != 2:
        return None
    match tree.body:
        case [ast.Return(ast.Name(input))] if input == names[1]:
            return lambda module: (_identity, (), {})
        case [ast.Return(ast.Call(function, [ast.Name(input), *rest], keywords)) as statement] if input == names[1]:
            read = [function, *rest, *[each.value for each in keywords]]
            if all(_is_plain_read(each, owner, *names) for each in read):
                statement.value = ast.Tuple(source.call_as_data(function, rest, keywords), ast.Load())
                del tree.args.args[1]
                tree.args.defaults.clear()
                return source.function_from(forward, tree, {})
    return None


def step_of(
    function: Any, arguments: Sequence = (), keywords: dict | None = None, *, heeds_hooks: bool = True
) -> Step | Declined:
    """What `function(input, *arguments, **keywords)` would do now, or why it has to be called as it is."""
    owner: Any = None
    while not (arguments or keywords) and isinstance(function, Module):
        owner = type(function)
        if heeds_hooks and not is_only_forward(function):
            return Declined(f"a {owner.__name__} is hooked, wrapped or compiled")
        read = _call_reader(owner, getattr(owner, "forward", None), owner.__call__)  # A ScriptModule's has none.
        function, arguments, keywords = read(function) if read else (None, (), None)
    if type(function) is functools.partial and not function.args:
        function, keywords = function.func, function.keywords | (keywords or {})
    try:
        found = _STEPS[function](*arguments, **keywords) if keywords else _STEPS[function](*arguments)
    except (KeyError, TypeError):
        found = None
    if found is None:
        return Declined(f"no kernel does what {getattr(owner or function, '__name__', 'a callable')} does")
    return found


def bare_linear(function: object, arguments: Sequence = (), keywords: dict | None = None) -> LinearStep | None:
    """The call's step if it is a Linear that nothing hooks, wraps or quantises."""
    step = step_of(function, arguments, keywords)
    return step if type(step) is LinearStep and type(step.weight) in PLAIN_CLASSES else None
