"""Fuses a `forward` and the methods of its module that it names."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.fusion.entries import give_entry
from gems_dropout.fusion.fusions import Fusion, MakeTwin
from gems_dropout.fusion.guards.attempts import Attempt
from gems_dropout.fusion.guards.crossings import Crossing
from gems_dropout.fusion.patterns.attention import NAME as ATTENTION
from gems_dropout.fusion.reading.lowering import Instruction
from gems_dropout.fusion.reading.source import Unreadable
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.twins.attending import Attention, attention_of
from gems_dropout.fusion.twins.matching import NO_PATTERN
from gems_dropout.fusion.twins.placing import Placement, Placer
from gems_dropout.fusion.twins.rewriting import Changes, twin_of, twins_code, windows_of
from gems_dropout.runtime.private.transformers_private import attention_implementation

MAX_HELPER_DEPTH = 3


@dataclasses.dataclass
class _Visit:
    """To one method, from one place."""

    placer: Placer
    depth: int = 0
    is_idle: bool = False  # It is called only in branches that are switched off.
    crossings: dict[Placement, Callable[[Record], Crossing]] = dataclasses.field(default_factory=dict)
    attention: Attention = dataclasses.field(default_factory=Attention)

    def is_idle_at(self, instruction: Instruction) -> bool:
        return self.is_idle or self.placer.lookup.is_taken(instruction.block) is False

    @property
    def changes(self) -> Changes:
        return Changes(tuple(self.placer.placements), self.attention.regions, self.attention.detours)

    def twin_maker(self) -> MakeTwin:
        function, method, attention = self.placer.function, self.placer.method, self.attention
        code, placements, crossings = twins_code(method, self.changes), self.changes.placements, self.crossings

        def make_twin(record: Record) -> Callable[..., object]:
            attempts: list[Attempt | Crossing] = []
            for window, each in windows_of(placements):
                has_linear = window is each.with_linear
                attempts.append(
                    Attempt(each.pattern, record, has_linear=has_linear) if each.pattern else crossings[each](record)
                )
            return twin_of(function, code, [*attempts, *attention.attempts(method, record)])

        return make_twin


def _crossing(function: Any, make_twin: MakeTwin, record: Record) -> Crossing:
    give_entry(function)  # Its code would otherwise change when another module is fused.
    return Crossing(function, make_twin(record), record)


class _Survey:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.twins: dict[Any, MakeTwin] = {}
        self.patterns: list[str] = []
        self.idle_patterns: list[str] = []
        self.has_dropout = False
        self._seen: set[object] = set()

    def add(self, function: Any, depth: int = 0, *, is_idle: bool = False) -> None:
        if function not in self._seen:
            self._seen.add(function)
            self._place(visit := _Visit(Placer(self._module, function), depth, is_idle))
            if any(visit.changes):
                self.twins[function] = visit.twin_maker()

    def _place(self, visit: _Visit) -> None:
        visit.attention = attention_of(visit.placer.method, visit.placer.lookup, attention_implementation(self._module))
        for widest, *_ in visit.attention.regions:
            visit.placer.reserve(widest.instructions)
        if visit.attention.is_expected and not visit.is_idle:
            self.patterns.append(ATTENTION)
        for function, calls in visit.placer.helpers() if visit.depth < MAX_HELPER_DEPTH else ():
            with contextlib.suppress(Unreadable):  # Such a helper is just called.
                others = [call for call in calls if not self._crosses(visit, call, function)]
                if others or not calls:
                    is_idle = all(map(visit.is_idle_at, others)) if others else visit.is_idle
                    self.add(inspect.unwrap(function), visit.depth + 1, is_idle=is_idle)
        for dropout in visit.placer.dropouts():
            self.has_dropout = True
            visit.placer.place_within(dropout)
        for each in visit.placer.placements:
            if each.pattern:
                (self.idle_patterns if visit.is_idle_at(each.window.first) else self.patterns).append(each.pattern.name)

    def _crosses(self, caller: _Visit, call: Instruction, function: Any) -> bool:
        """Whether a pattern begins in the helper and goes on after this call of it. It is then placed."""
        if hasattr(function, "__wrapped__"):
            return False
        helper = _Visit(Placer(self._module, function), caller.depth + 1, caller.is_idle_at(call))
        if rest := helper.placer.place_across(caller.placer, call):
            self._place(helper)
            caller.crossings[rest] = functools.partial(_crossing, function, helper.twin_maker())
            caller.placer.place(rest)
        return bool(rest)


def fuse_methods(module: torch.nn.Module, forward: Any) -> Fusion:
    """Without a reason, the module has no dropout that could be seen."""
    survey = _Survey(module)
    survey.add(forward)
    patterns = tuple(survey.patterns or survey.idle_patterns)
    return Fusion(patterns, NO_PATTERN if survey.has_dropout and not patterns else None, survey.twins)
