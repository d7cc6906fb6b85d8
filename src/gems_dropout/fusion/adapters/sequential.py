"""`nn.Sequential`, whose patterns lie across the turns of a loop."""

import functools
from typing import Any

import torch

from gems_dropout.fusion.adapters.guard import check_unchanged
from gems_dropout.fusion.chains import Match, deferrers, finish
from gems_dropout.fusion.matching import best_match
from gems_dropout.fusion.patterns.pattern import Around
from gems_dropout.fusion.records import Fusion, records
from gems_dropout.fusion.steps import Dropout, Identity, Linear, step_of

CLASS = "torch.nn.modules.container.Sequential"
_DIGESTS = {"forward": {"11c26555da74"}}


def _forward(length: int, linked: dict[int, Any], ends: dict[int, Match], self: torch.nn.Sequential, input: Any) -> Any:
    children = list(self)
    if len(children) != length:
        records[id(self)].note("its children have changed: call fuse() again")
        return torch.nn.Sequential.forward(self, input)
    for at, child in enumerate(children):
        input = linked[at](0, child, (input,), {}) if at in linked else child(input)
        if at in ends:
            input = finish(ends[at], self, input)
    return input


def adapt(module: Any, owner: type) -> Fusion:
    steps: list[Any] = [step_of(child, heeds_hooks=False) for child in module]
    linked: dict[int, Any] = {}
    ends: dict[int, Match] = {}
    for at, step in enumerate(steps):
        if type(step) is Dropout and (found := best_match(steps, at)):
            pattern, taken = found
            later = (steps[index] for index in range(taken.stop, len(steps)) if type(steps[index]) is not Identity)
            ends[taken[-1]] = Match(pattern, Around(owns_output=type(next(later, None)) is Linear))
            linked.update(zip(taken, deferrers(pattern, taken), strict=True))
            steps[taken[-1]] = None  # It cannot also open the next pattern.
    if not ends:
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    patterns = tuple(match.pattern.name for match in ends.values())
    return Fusion(functools.partial(_forward, len(steps), linked, ends), patterns)
