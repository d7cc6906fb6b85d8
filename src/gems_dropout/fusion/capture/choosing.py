"""Guesses which modules drop, and which are worth capturing. A wrong guess costs time, and changes no result."""

import inspect
import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.advice import Advice
from gems_dropout.fusion.entries import MARK, forward_of, owner_of_forward
from gems_dropout.fusion.records import Dropping, Route
from gems_dropout.runtime.private.torch_private import CHILDREN, PARAMETERS

MAX_LEAVES_OF_A_SMALL_MODEL = 24  # which is captured whole, even if its blocks repeat
INSIDE_AN_RNN = "it drops inside cuDNN's RNN, which is out of reach"

_TORCHS_DROPOUTS = tuple(value for name, value in vars(torch.nn).items() if "Dropout" in name)
_COLLECTIONS = (torch.nn.ModuleDict, torch.nn.ModuleList)
_DROPS = re.compile(r"(?<!layer)drop|stochastic_?depth", re.IGNORECASE)
_ATTENDS = re.compile(r"scaled_dot_product|multi_head_attention|attention_dropout")
_names_by_function: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if name != MARK)
    for inner in [each for each in code.co_consts if isinstance(each, types.CodeType)]:
        yield from _names_in(inner)


def _is_torchs(function: types.FunctionType) -> bool:
    return function.__globals__.get("__name__", "").partition(".")[0] == "torch"


def _telling_names(first: types.FunctionType, kind: type) -> str:
    """Those that speak of dropout, in that function and in the methods and functions that it names."""
    if first not in _names_by_function:
        waiting, seen, names = [first], {first}, set[str]()
        while waiting:
            names |= (own := set(_names_in((function := waiting.pop()).__code__)))
            named = [function.__globals__.get(name) for name in own] + [getattr(kind, name, None) for name in own]
            packages = [each for each in named if type(each) is types.ModuleType]
            named += [vars(package).get(name) for package in packages for name in own]
            functions = {each for each in named if type(each) is types.FunctionType} - seen
            new = {each for each in functions if each.__globals__ is first.__globals__ or not _is_torchs(each)}
            waiting += new
            seen |= new
        _names_by_function[first] = " ".join(each for each in names if _DROPS.search(each) or _ATTENDS.search(each))
    return _names_by_function[first]


def _is_ours(module: torch.nn.Module) -> bool:
    """It is fused already."""
    return owner_of_forward(type(module)).__module__ == "gems_dropout.nn"


def is_dropout(module: torch.nn.Module) -> bool:
    """Or stochastic depth. The report counts it for the module that calls it."""
    is_named_so = _DROPS.search(type(module).__name__) and not (vars(module)[CHILDREN] or vars(module)[PARAMETERS])
    return bool(isinstance(module, _TORCHS_DROPOUTS) or is_named_so) and not _is_ours(module)


def _own_children(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """With the items of its lists and dicts."""
    for name, child in module.named_children():
        yield from _own_children(child, f"{prefix}{name}.") if type(child) in _COLLECTIONS else [(prefix + name, child)]


def _dropping_of_child(name: str, child: Any) -> Dropping:
    rate = vars(child).get("p", vars(child).get("drop_prob"))
    route = Route.BACKEND if isinstance(child, _TORCHS_DROPOUTS) else Route.STOCK
    advice = Advice.EVEN_AT_ZERO if name.partition(".")[0] == "lora_dropout" else None
    return Dropping(
        f"its child {name}", Route.IDLE if isinstance(rate, int | float) and rate == 0 else route, advice=advice
    )


def expected_droppings(module: torch.nn.Module) -> tuple[Dropping, ...]:
    """Before a graph has shown the real ones."""
    if isinstance(module, torch.nn.RNNBase):
        place = f"{type(module).__name__}'s dropout"
        return (Dropping(place, Route.STOCK, obstacle=INSIDE_AN_RNN),) * bool(module.dropout and module.num_layers > 1)
    if type(module) in _COLLECTIONS or is_dropout(module) or _is_ours(module):
        return ()
    children = dict(_own_children(module))
    if found := [_dropping_of_child(name, child) for name, child in children.items() if is_dropout(child)]:
        return tuple(found)
    functions = filter(inspect.isfunction, (forward_of(type(module)), *vars(module).values()))
    names = [name for each in functions for name in _telling_names(each, type(module)).split()]
    if not (names := [name for name in names if name not in children]):
        return ()
    rates = [value for name, value in vars(module).items() if _DROPS.search(name) and type(value) is float]
    if holders := [name for name in names if any(child.startswith(f"{name}.") for child in children)]:
        advice = Advice.EVEN_AT_ZERO if holders[0] == "lora_dropout" else None  # peft's then holds an Identity.
        return (Dropping(f"its child {holders[0]}", Route.IDLE, advice=advice),)
    if rates and not any(rates):
        return (Dropping("its forward", Route.IDLE),)
    if any(map(_ATTENDS.search, names)):
        return (Dropping("its attention", Route.STOCK, advice=Advice.ATTENTION),)
    return (Dropping("its forward", Route.BACKEND),)


class Survey(NamedTuple):
    expected: tuple[Dropping, ...]
    may_drop: bool  # in itself or further in
    leaves: int
    repeats_blocks: bool

    @property
    def is_captured_by_blocks(self) -> bool:
        """One graph then serves all of those, where the whole would take as long to capture as all of them."""
        return self.repeats_blocks and self.leaves > MAX_LEAVES_OF_A_SMALL_MODEL


def survey(module: torch.nn.Module, known: dict[torch.nn.Module, Survey]) -> Survey:
    if module not in known:
        children = {child: survey(child, known) for child in module.children()}
        expected = expected_droppings(module)
        is_a_list = isinstance(module, (*_COLLECTIONS, torch.nn.Sequential))
        blocks = [type(child) for child, found in children.items() if found.may_drop and is_a_list]
        known[module] = Survey(
            expected,
            may_drop=any(each.obstacle != INSIDE_AN_RNN for each in expected)
            or any(each.may_drop for each in children.values()),
            leaves=sum(each.leaves for each in children.values()) or 1,
            repeats_blocks=len(set(blocks)) < len(blocks) or any(each.repeats_blocks for each in children.values()),
        )
    return known[module]
