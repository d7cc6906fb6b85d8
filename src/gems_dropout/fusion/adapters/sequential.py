"""`nn.Sequential`, whose patterns lie across the turns of a loop."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.adapters.digests import check_unchanged
from gems_dropout.fusion.entries import as_written
from gems_dropout.fusion.fusions import Fusion
from gems_dropout.fusion.guards.attempts import Attempt
from gems_dropout.fusion.guards.callees import step_of, unhooked
from gems_dropout.fusion.guards.objections import CHILDREN_CHANGED
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.settings import Settings
from gems_dropout.fusion.steps import DropoutStep, IdentityStep, LinearStep
from gems_dropout.fusion.twins.matching import REACH, Match, matches
from gems_dropout.runtime.private.torch_private import CHILDREN, hidden_from_dynamo

CLASSES = ("torch.nn.modules.container.Sequential",)
_DIGESTS = {"forward": {"11c26555da74"}}


class _Window(NamedTuple):
    attempt: Attempt
    names: list[str]  # of the children that it stands in for
    takers: list[str]


def _make_twin(forward: Any, names: list[str], found: list[tuple[Match, int]], record: Record) -> Callable[..., object]:
    windows: dict[int, _Window] = {}  # by their first child
    for match, takers in found:
        for start in range(match.start - match.wants_linear, match.start + 1):
            attempt = Attempt(match.pattern, record, has_linear=start < match.start)
            windows[start] = _Window(attempt, names[start : match.stop], names[match.stop : match.stop + takers])
    iterate, original = torch.nn.Sequential.__iter__, as_written(forward)

    @hidden_from_dynamo
    def twin(module: torch.nn.Sequential, input: Any) -> object:
        children = module.__dict__[CHILDREN]
        if [*children] != names or type(module).__iter__ is not iterate:
            record.note(CHILDREN_CHANGED)
            return original(module, input)
        resume_at = 0
        for at, child in enumerate(children.values()):
            if at < resume_at:
                continue
            if window := windows.get(at):
                steps = [step_of(children[name]) for name in window.names]
                outcome = window.attempt.run(input, steps, [step_of(children[name]) for name in window.takers])
                if type(outcome) is torch.Tensor:
                    input, resume_at = outcome, at + len(steps)
                    del outcome
                    continue
            input = child(input)
        return input

    return twin


def _count_takers(steps: list) -> int:
    """Of the steps after a pattern, up to a Linear. 0 if they lead elsewhere."""
    count = len([*itertools.takewhile(lambda step: type(step) is IdentityStep, steps)]) + 1
    return count if LinearStep in map(type, steps[count - 1 : count]) else 0


def adapt(module: torch.nn.Sequential, owner: Any, settings: Settings) -> Fusion:
    children = vars(module)[CHILDREN]
    steps: list = [unhooked(step_of(child)) for child in children.values()]
    found = []
    for at, step in enumerate(steps):
        if type(step) is DropoutStep and (match := next(matches(steps, at), None)):
            found.append((match, match.wants_takers and _count_takers(steps[match.stop : match.stop + REACH])))
            steps[match.stop - 1] = None  # It cannot also open the next pattern.
    if not found:
        return Fusion()
    check_unchanged(owner, _DIGESTS)
    make_twin = functools.partial(_make_twin, owner.forward, [*children], found)
    return Fusion(tuple(match.pattern.name for match, _ in found), twins={owner.forward: make_twin})
