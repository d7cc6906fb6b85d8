"""What must hold for a graph to stand for a module's code, and Dynamo's guards do not check."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target

# A graph names these, or functions that call them. A kernel would pass over what a library has put in their place.
_BUILTINS = (
    *("torch.layer_norm", "torch.rms_norm", "torch.relu"),
    *[f"Tensor.{name}" for name in ["softmax", "relu", "matmul", "masked_fill", "bernoulli_", "add", "mul"]],
    *[f"Tensor.__{name}__" for name in ("add", "iadd", "mul")],
)
_present = operator.attrgetter(*[name.removeprefix("torch.") for name in _BUILTINS])
_STOCKS = tuple(map(torch_private.builtin, _BUILTINS))


def obstacle_in_the_process() -> str | None:
    """It is looked for on each call."""
    if not torch_private.is_plain_thread() or torch_private.has_function_mode():
        return "a mode or transform is active"
    if any(torch_private.GLOBAL_HOOKS) or torch.nn.Module.__call__ is not torch_private.MODULE_CALL:
        return "every module is hooked or traced"
    if "training" in vars(torch.nn.Module):
        return "mc_dropout decides what drops"
    if (present := _present(torch)) != _STOCKS:
        return f"{_BUILTINS[[*map(operator.is_, present, _STOCKS)].index(False)]} has been replaced"
    return None


def is_watched(module: torch.nn.Module) -> bool:
    """Hooks are not traced: a checkpoint could not recompute its forward's graph once one has gone."""
    return torch_private.has_hooks(module) or torch_private.is_compiled(module)


def own_guard(classes: Iterable[type], traced: Iterable[CodeType], *, has_picked_backend: bool) -> Callable[[], bool]:
    """Whether each method of those classes that was traced is still the same, and what SDPA picks its backend by."""
    settings = functools.partial(torch_private.backend_settings, target.device_type)
    traced_ids, scope = set(map(id, traced)), dict[str, Any](settings=settings, picked_by=settings())
    tests = ["settings() == picked_by" if has_picked_backend else "True"]
    for kind in classes:
        attributes = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
        for name, method in attributes.items():
            is_a_method = inspect.isfunction(method) and name.isidentifier()
            if is_a_method and (id(method.__code__) in traced_ids or name == "__call__"):
                at = len(tests)
                scope |= {f"kind{at}": kind, f"method{at}": method, f"code{at}": method.__code__}
                tests.append(f"kind{at}.{name} is method{at} and method{at}.__code__ is code{at}")
    return eval(f"lambda: {' and '.join(tests)}", scope)
