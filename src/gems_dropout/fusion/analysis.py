"""Decides how one module is fused, or why it is not. Nothing is changed here."""

from collections.abc import Iterator
from typing import Any

import torch

from gems_dropout.fusion.adapters import peft_lora, sequential
from gems_dropout.fusion.matching import NO_PATTERN
from gems_dropout.fusion.reading import source
from gems_dropout.fusion.records import Fusion
from gems_dropout.fusion.rewriting import rewrite
from gems_dropout.fusion.steps import DropoutStep, step_of
from gems_dropout.runtime.declining import Declined

# By name, so that no library has to be imported.
_ADAPTERS = {adapter.CLASS: adapter.adapt for adapter in (peft_lora, sequential)}
_DROPOUTS = tuple(value for name, value in vars(torch.nn).items() if "Dropout" in name)
_OWN_MODULES = "gems_dropout.nn"  # They are fused already.
_COLLECTIONS = (torch.nn.ModuleDict, torch.nn.ModuleList)


def own_children(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Those that the module itself calls, which include the items of its lists and dicts."""
    for child in module.children():
        yield from own_children(child) if type(child) in _COLLECTIONS else (child,)


def _fusion_for(module: torch.nn.Module, base: type) -> Fusion:
    owner: Any = next(each for each in base.__mro__ if "forward" in vars(each))
    adapt = _ADAPTERS.get(f"{owner.__module__}.{owner.__qualname__}")
    fusion = adapt(module, owner) if adapt else rewrite(module, vars(owner)["forward"])
    if fusion.forward and "forward" in vars(module):
        return Fusion(reason="it has a forward of its own, as when accelerate hooks it: call fuse() before that")
    if fusion.forward and (
        isinstance(module, torch.fx.GraphModule) or torch.nn.utils.parametrize.is_parametrized(module)
    ):
        return Fusion(reason="PyTorch manages its class, as a GraphModule's or a parametrised module's")
    return fusion._replace(original=vars(owner)["forward"])


def analyse(module: torch.nn.Module, base: type) -> Fusion:
    """`base` is the module's class without fusion. With neither a forward nor a reason, it holds no dropout."""
    if (
        type(module) in _COLLECTIONS
        or isinstance(module, _DROPOUTS)
        or getattr(getattr(base, "forward", None), "__module__", None) == _OWN_MODULES
        or type(step_of(module, heeds_hooks=False)) is not Declined
    ):
        return Fusion()
    dropouts = [each for each in own_children(module) if isinstance(each, _DROPOUTS)]
    try:
        fusion = _fusion_for(module, base)
    except source.Unreadable as error:
        fusion = Fusion(reason=str(error) if dropouts else None)
    if fusion.forward or fusion.reason or not dropouts:
        return fusion
    if any(type(step_of(each, heeds_hooks=False)) is DropoutStep for each in dropouts):
        return fusion._replace(reason=NO_PATTERN)
    kind = type(dropouts[0])
    return fusion._replace(reason=f"only torch.nn.Dropout is fused, and it has a {kind.__module__}.{kind.__name__}")
