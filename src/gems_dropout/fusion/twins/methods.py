"""Fuses a `forward` and the methods of its module that it names."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.fusion.entries import give_entry
from gems_dropout.fusion.fusions import Fusion, MakeTwin
from gems_dropout.fusion.guards.sites import Attempt, Crossing
from gems_dropout.fusion.reading.lowering import Instruction
from gems_dropout.fusion.reading.source import Unreadable
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.twins.matching import NO_PATTERN
from gems_dropout.fusion.twins.placing import Placement, Placer
from gems_dropout.fusion.twins.rewriting import twin_of, twins_code, windows_of

MAX_HELPER_DEPTH = 3

MakeCrossing = Callable[[Record], Crossing]


def _crossing(function: Any, make_twin: MakeTwin, record: Record) -> Crossing:
    give_entry(function)  # Its code would otherwise change when another module is fused.
    return Crossing(function, make_twin(record), record)


def _twin_maker(placer: Placer, crossings: dict[Placement, MakeCrossing]) -> MakeTwin:
    function, placements = placer.function, tuple(placer.placements)
    code = twins_code(placer.method, placements)

    def make_twin(record: Record) -> Callable[..., object]:
        attempts: list = [
            Attempt(each.pattern, record, has_linear=window is each.with_linear)
            if each.pattern
            else crossings[each](record)
            for window, each in windows_of(placements)
        ]
        return twin_of(function, code, attempts)

    return make_twin


class _Survey:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.twins: dict[Any, MakeTwin] = {}
        self.patterns: list[str] = []
        self.idle_patterns: list[str] = []  # in branches that are switched off
        self.has_dropout = False
        self._seen: set[object] = set()

    def _make_twin(self, placer: Placer, depth: int, *, is_idle: bool) -> MakeTwin | None:
        crossings: dict[Placement, MakeCrossing] = {}
        for function, calls in placer.helpers() if depth < MAX_HELPER_DEPTH else ():
            try:
                uncrossed = [
                    call for call in calls if not self._cross(placer, call, function, crossings, depth, is_idle)
                ]
                if uncrossed or not calls:
                    is_off = bool(calls) and all(placer.is_switched_off(call.block) for call in uncrossed)
                    self.add(inspect.unwrap(function), depth + 1, is_idle=is_idle or is_off)
            except Unreadable:
                continue
        for dropout in placer.dropouts():
            self.has_dropout = True
            placer.place_within(dropout)
        for each in placer.placements:
            if each.pattern:
                is_off = is_idle or placer.is_switched_off(each.window.first.block)
                (self.idle_patterns if is_off else self.patterns).append(each.pattern.name)
        return _twin_maker(placer, crossings) if placer.placements else None

    def _cross(
        self,
        caller: Placer,
        call: Instruction,
        function: Any,
        crossings: dict[Placement, MakeCrossing],
        depth: int,
        is_idle: bool,
    ) -> bool:
        helper = None if hasattr(function, "__wrapped__") else Placer(self._module, function)
        if not helper or not (rest := helper.place_across(caller, call)):
            return False
        make_twin = self._make_twin(helper, depth + 1, is_idle=is_idle or caller.is_switched_off(call.block))
        assert make_twin
        caller.place(rest)
        crossings[rest] = functools.partial(_crossing, function, make_twin)
        return True

    def add(self, function: Any, depth: int = 0, *, is_idle: bool = False) -> None:
        if function not in self._seen:
            self._seen.add(function)
            if make_twin := self._make_twin(Placer(self._module, function), depth, is_idle=is_idle):
                self.twins[function] = make_twin


def fuse_methods(module: torch.nn.Module, forward: Any) -> Fusion:
    """Without a reason, the module has no dropout that could be seen."""
    survey = _Survey(module)
    survey.add(forward)
    if not survey.twins:
        return Fusion(reason=NO_PATTERN if survey.has_dropout else None)
    return Fusion(tuple(survey.patterns or survey.idle_patterns), twins=survey.twins)
