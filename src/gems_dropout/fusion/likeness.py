"""Tells which modules are built alike, so that one analysis serves them all. This too is only a guess."""

from collections.abc import Sequence

import torch

from gems_dropout.runtime.private.torch_private import BUFFERS, CHILDREN, PARAMETERS
from gems_dropout.runtime.private.transformers_private import attention_implementation


def _summary(value: object) -> object:
    """What an analysis may go by. An int is left out, since a layer may know its own number."""
    if value is None or type(value) in (bool, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return type(value), None if torch.nn.parameter.is_lazy(value) or value.is_nested else value.shape
    if type(value) is dict:
        return tuple(each for each in value.values() if type(each) is bool)  # such as peft's `use_dora`
    return id(value) if callable(value) else type(value)


def likenesses(modules: Sequence[torch.nn.Module]) -> list[int]:
    """A number for each, given parents before their children."""
    numbers: dict[tuple, int] = {}
    by_id: dict[int, int] = {}
    for module in reversed(modules):
        own = vars(module)
        values = [*own.items(), *own[PARAMETERS].items(), *own[BUFFERS].items()]
        settings = tuple((name, _summary(value)) for name, value in values)
        children = tuple((name, by_id.get(id(child), id(child))) for name, child in own[CHILDREN].items())
        by_id[id(module)] = numbers.setdefault(
            (type(module), settings, children, attention_implementation(module)), len(numbers)
        )
    return [by_id[id(each)] for each in modules]
