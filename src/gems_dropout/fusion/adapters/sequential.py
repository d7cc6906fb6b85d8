"""`nn.Sequential`, whose patterns lie across the turns of a loop."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.fusion.adapters.digests import check_unchanged
from gems_dropout.fusion.chains import CHILDREN_CHANGED, Match, deferrers, finish
from gems_dropout.fusion.matching import best_match
from gems_dropout.fusion.patterns.pattern import Around
from gems_dropout.fusion.records import Fusion, records
from gems_dropout.fusion.steps import DropoutStep, IdentityStep, LinearStep, step_of

CLASS = "torch.nn.modules.container.Sequential"
_DIGESTS = {"forward": {"11c26555da74"}}


def _forward(
    length: int, linked: dict[int, Callable], ends: dict[int, Match], self: torch.nn.Sequential, input: Any
) -> object:
    children = list(self)
    if len(children) != length:
        records[id(self)].note(CHILDREN_CHANGED)
        return torch.nn.Sequential.forward(self, input)
    for at, child in enumerate(children):
        input = linked[at](0, child, (input,), {}) if at in linked else child(input)
        if at in ends:
            input = finish(ends[at], self, input)
    return input


def adapt(module: torch.nn.Sequential, owner: type) -> Fusion:
    steps: list = [step_of(child, heeds_hooks=False) for child in module]
    linked: dict[int, Callable] = {}
    ends: dict[int, Match] = {}
    for at, step in enumerate(steps):
        if type(step) is DropoutStep and (found := best_match(steps, at)):
            pattern, taken = found
            later = (steps[index] for index in range(taken.stop, len(steps)) if type(steps[index]) is not IdentityStep)
            ends[taken[-1]] = Match(pattern, Around(owns_output=type(next(later, None)) is LinearStep))
            linked.update(zip(taken, deferrers(pattern, taken), strict=True))
            steps[taken[-1]] = None  # It cannot also open the next pattern.
    if not ends:
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    patterns = tuple(match.pattern.name for match in ends.values())
    return Fusion(functools.partial(_forward, len(steps), linked, ends), patterns)
