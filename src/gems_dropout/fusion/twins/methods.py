"""Fuses a `forward` and the methods of its module that it names."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from gems_dropout.fusion.droppings import Dropping, Keys
from gems_dropout.fusion.fusions import Context, Ending, Fusion, MakeTwin
from gems_dropout.fusion.guards.attempts import Attempt, PreNormAttempt
from gems_dropout.fusion.guards.crossings import Crossing, IntoChild, IntoFunction, Passage
from gems_dropout.fusion.patterns.attention import NAME as ATTENTION
from gems_dropout.fusion.reading.branches import Branch
from gems_dropout.fusion.reading.lowering import Instruction, Kind
from gems_dropout.fusion.reading.source import Unreadable
from gems_dropout.fusion.reading.windows import Window
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.skipping.skipper import NO_BRANCH, Skipper
from gems_dropout.fusion.twins.attending import Attention, attention_of
from gems_dropout.fusion.twins.guessing import Guesser
from gems_dropout.fusion.twins.inventory import Inventory, place_of
from gems_dropout.fusion.twins.placing import Placement, Placer
from gems_dropout.fusion.twins.rewriting import Changes, twin_of, twins_code
from gems_dropout.runtime.private.transformers_private import attention_implementation

MAX_HELPER_DEPTH = 3


@dataclasses.dataclass
class _Callee:
    """Whose ending a call goes into."""

    ending: Ending
    keys: Keys | None = None  # that lead to it, if it is a child

    def passage(self, record: Record) -> Passage:
        return IntoChild(record) if self.keys else IntoFunction(self.ending.function, self.ending.make_twin(record))

    @property
    def dropping(self) -> Keys:
        """The keys of the module that holds the dropout."""
        return (*(self.keys or ()), *self.ending.keys)


class _Visit:
    """To one method."""

    def __init__(self, guesser: Guesser, depth: int, *, is_idle: bool = False) -> None:
        """It `is_idle` if it is called only in branches that are switched off."""
        self.guesser, self.placer, self.depth, self.is_idle = guesser, Placer(guesser), depth, is_idle
        self.callees: dict[Instruction, _Callee] = {}  # by their call
        self.attention = Attention()

    def is_idle_at(self, instruction: Instruction) -> bool:
        return self.is_idle or self.guesser.lookup.is_taken(instruction.block) is False

    @property
    def changes(self) -> Changes:
        return Changes(tuple(self.placer.placements), None, self.attention.regions, self.attention.detours)

    def twin_maker(self, changes: Changes) -> MakeTwin:
        function, method, attention, callees = self.guesser.function, self.guesser.method, self.attention, self.callees
        code, file = twins_code(method, changes), method.definition.filename
        parts = [(part, each, place_of(file, each.dropout)) for part, each in changes.attempted()]

        def make_twin(record: Record) -> Callable[..., object]:
            attempts = [_attempt_for(*each, callees, record) for each in parts]
            attempts += [callees[changes.tail_call].passage(record)] if changes.tail_call else []
            return twin_of(function, code, [*attempts, *attention.attempts(method, record)])

        return make_twin


def _attempt_for(
    part: Window | Branch, placement: Placement, place: str, callees: dict[Instruction, _Callee], record: Record
) -> object:
    pattern = placement.pattern
    assert pattern
    if isinstance(part, Branch):
        return Skipper(record, part.attributes)
    attempt = functools.partial(PreNormAttempt if placement.ahead else Attempt, pattern, record, place=place)
    if not placement.is_crossing:
        return attempt(has_lead=part is placement.wider)
    callee, with_lead = callees[part.first], attempt(has_lead=True) if pattern.lead else None
    return Crossing(callee.passage(record), attempt(has_lead=False), with_lead, callee.ending.is_item)


class _Survey:
    def __init__(self, module: torch.nn.Module, context: Context) -> None:
        self._module, self._context = module, context
        self.fusion = Fusion()
        self.idle_patterns: tuple[str, ...] = ()
        self.droppings: dict[Instruction, Dropping] = {}
        self._visits: dict[object, _Visit | None] = {}  # None while it lasts

    def add(self, function: FunctionType, depth: int = 0, *, is_idle: bool = False) -> None:
        if function not in self._visits:
            self._visits[function] = None
            self._place(visit := _Visit(Guesser(self._module, function), depth, is_idle=is_idle))
            if any(visit.changes):
                self.fusion.twins[function] = visit.twin_maker(visit.changes)
            self._visits[function] = visit

    def _place(self, visit: _Visit) -> None:
        guesser, placer, fusion = visit.guesser, visit.placer, self.fusion
        visit.attention = attention_of(guesser.method, guesser.lookup, attention_implementation(self._module))
        for widest, *_ in visit.attention.regions:
            placer.reserve(widest)
        if visit.attention.is_expected and not visit.is_idle:
            fusion.patterns += (ATTENTION,)
        for function, calls in guesser.helpers() if visit.depth < MAX_HELPER_DEPTH else ():
            with contextlib.suppress(Unreadable):  # Such a helper is just called.
                is_idle = all(map(visit.is_idle_at, calls)) if calls else visit.is_idle
                self.add(inspect.unwrap(function), visit.depth + 1, is_idle=is_idle)
                for call in calls:
                    self._cross(visit, call, self.ending_of(function))
        for drop in (drops := guesser.drops()):
            placer.place_within(drop)
        for call, path, child in guesser.calls_of_children():
            if placer.goes_into_a_sum(call):
                self._cross(visit, call, self._context.ending_of(child), path.keys)
        if self._context.settings.skip_dropped and not placer.find_branches():
            fusion.why_whole = NO_BRANCH
        for each in placer.placements:
            if visit.is_idle_at(each.window.first):
                self.idle_patterns += (each.name,)
            else:
                fusion.patterns += (each.name,)
        inventory = Inventory(guesser)
        inventory.add_patterns(
            drops, placer.placements, {call: each.ending.step for call, each in visit.callees.items()}
        )
        inventory.add_the_rest(visit.attention)
        self.droppings |= {call: each for call, each in inventory.found.items() if not visit.is_idle_at(call)}
        joined = [each.ending.call for each in visit.callees.values() if not each.dropping]
        self.droppings = {call: each for call, each in self.droppings.items() if call not in joined}

    def _cross(self, caller: _Visit, call: Instruction, ending: Ending | None, keys: Keys | None = None) -> None:
        if ending is None:
            return
        callee = _Callee(ending, keys)
        if caller.placer.place_after(call, ending.step, is_item=ending.is_item):
            caller.callees[call] = callee
        if call in caller.callees and callee.dropping:
            self.fusion.joined += (callee.dropping,)  # A loop's call may go into children of several classes.

    def _tail_callee(self, visit: _Visit, call: Instruction, depth: int) -> _Callee | None:
        guesser = visit.guesser
        for path, child in [each[1:] for each in guesser.calls_of_children() if each[0] is call]:
            return _Callee(ending, path.keys) if (ending := self._context.ending_of(child)) else None
        callee = guesser.lookup.first(call.operands[0].written)
        ending = self.ending_of(getattr(callee, "__func__", callee), depth + 1) if inspect.isroutine(callee) else None
        return _Callee(ending) if ending else None

    def ending_of(self, function: Any, depth: int = 0) -> Ending | None:
        """For a method that has been visited, or a decorator around one."""
        if depth > MAX_HELPER_DEPTH or not (visit := self._visits.get(inspect.unwrap(function))):
            return None
        with contextlib.suppress(Unreadable):
            if function is not visit.guesser.function:
                visit = _Visit(Guesser(self._module, function), depth)
            elif found := visit.placer.ending():
                (placement, drop), changes = found, visit.changes
                make_twin = visit.twin_maker(changes._replace(placements=(*changes.placements, placement)))
                is_item = placement.window.last.kind is Kind.GROUP
                return Ending(function, make_twin, drop.step, is_item, call=drop.operation.result)
            call = visit.guesser.method.returned
            if (
                call
                and call.kind in (Kind.CALL, Kind.STARRED_CALL)
                and (callee := self._tail_callee(visit, call, depth))
            ):
                visit.callees[call] = callee
                make_twin = visit.twin_maker(visit.changes._replace(tail_call=call))
                return callee.ending._replace(function=function, make_twin=make_twin, keys=callee.dropping)
        return None


def fuse_methods(module: torch.nn.Module, forward: FunctionType, context: Context) -> Fusion:
    survey = _Survey(module, context)
    survey.add(forward)
    fusion = survey.fusion
    fusion.patterns, fusion.ending = fusion.patterns or survey.idle_patterns, survey.ending_of(type(module).forward)
    last = fusion.ending and fusion.ending.call
    fusion.droppings = tuple(dataclasses.replace(each, is_last=call is last) for call, each in survey.droppings.items())
    return fusion
