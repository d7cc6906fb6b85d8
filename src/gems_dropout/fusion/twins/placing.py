"""Finds the windows in which a pattern is worth trying, for one method of one module."""

import dataclasses
import types
from typing import Any

import torch

from gems_dropout.fusion.guards.callees import is_dropout, is_step, step_of_call, step_on_second, unhooked
from gems_dropout.fusion.patterns.pattern import Pattern
from gems_dropout.fusion.reading.lowering import Instruction, Kind
from gems_dropout.fusion.reading.method import read
from gems_dropout.fusion.reading.operations import Operation, next_operation, operations_making, origin_of
from gems_dropout.fusion.reading.windows import Window, only_taker, window_over
from gems_dropout.fusion.steps import DropoutStep, IdentityStep, LinearStep
from gems_dropout.fusion.twins.lookup import Lookup
from gems_dropout.fusion.twins.matching import REACH, Match, matches


@dataclasses.dataclass(frozen=True)
class Placement:
    """It holds nothing of the module, so that modules with equal placements share their code."""

    window: Window
    pattern: Pattern | None = None  # None for the rest of one that a helper begins. The window begins with its call.
    with_linear: Window | None = None
    takers: tuple[Instruction, ...] = ()  # what will be called on the result
    is_continued: bool = False  # by the method's caller

    @property
    def widest(self) -> Window:
        return self.with_linear or self.window


@dataclasses.dataclass
class Link:
    """An operation, and the guess of its step."""

    operation: Operation
    step: object


class Placer:
    def __init__(self, module: torch.nn.Module, function: Any) -> None:
        self.function, self.method = function, read(function)
        self.lookup = Lookup(module, function, self.method.paths)
        self.placements: list[Placement] = []
        self._taken: set[Instruction] = set()

    def _guess(self, operation: Operation) -> Link:
        callee, first = operation.callee, self.lookup.first
        callees = (
            [getattr(torch.Tensor, callee, None)] if isinstance(callee, str) else self.lookup.candidates(callee.written)
        )
        others = [first(each.written) for each in operation.others]
        keywords = {name: first(each.written) for name, each in operation.keywords}
        step_of: Any = step_on_second if operation.is_input_second else step_of_call
        known = [unhooked(step) for each in callees if is_step(step := step_of(each, *others, **keywords))]
        return Link(operation, next((each for each in known if type(each) is DropoutStep), known[0] if known else None))

    def _link_making(self, result: Instruction) -> Link | None:
        guesses = (self._guess(each) for each in operations_making(result) if not each.is_input_second)
        return next((each for each in guesses if each.step), None)

    def dropouts(self) -> list[Link]:
        def may_drop(callee: object) -> bool:
            return any(is_dropout(step_of_call(callee, *rest)) for rest in ((), (0.5, True)))

        paths = [path for path in self.method.calls if any(map(may_drop, self.lookup.at(path)))]
        calls = sorted({call for path in paths for call in self.method.calls[path]}, key=lambda each: each.index)
        return [link for call in calls if (link := self._link_making(call)) and type(link.step) is DropoutStep]

    def links_after(self, value: Instruction) -> list[Link]:
        links: list[Link] = []
        while len(links) < REACH and (operation := next_operation(value)):
            links.append(self._guess(operation))
            value = operation.result
        return links

    def _links_before(self, link: Link) -> list[Link]:
        links = [link]
        while len(links) <= REACH and (before := self._link_making(origin_of(links[0].operation.input))):
            links.insert(0, before)
        return links[:-1]

    def _window(self, links: list[Link], **ends: Any) -> Window | None:
        window = window_over(self.method, [each.operation for each in links], **ends)
        return window if window and self._taken.isdisjoint(window.instructions) else None

    def _takers(self, window: Window) -> tuple[Instruction, ...]:
        """The callees on the result's way into a Linear, if the window can look at them."""
        takers: list[Instruction] = []
        value = window.last
        while len(takers) < REACH and (call := only_taker(self.method, value)) and (link := self._link_making(call)):
            takers.append(callee := call.operands[0])
            owner = callee.operands[0].written if callee.kind is Kind.ATTRIBUTE else None
            is_own_child = getattr(owner, "id", None) == self.method.definition.code.co_varnames[0]
            if not (is_own_child or callee.index < window.first.index):
                break
            if type(link.step) is not IdentityStep:
                return tuple(takers) if type(link.step) is LinearStep else ()
            value = call
        return ()

    def _placement(self, match: Match, links: list[Link], *, is_continued: bool) -> Placement | None:
        window = self._window(links[match.start : match.stop], is_returned=is_continued)
        if window is None:
            return None
        wider = (
            self._window(links[match.start - 1 : match.stop], is_returned=is_continued) if match.wants_linear else None
        )
        return Placement(window, match.pattern, wider, self._takers(window) if match.wants_takers else (), is_continued)

    def reserve(self, instructions: list[Instruction]) -> None:
        """No window will hold any of these."""
        self._taken.update(instructions)

    def place(self, placement: Placement) -> None:
        self.placements.append(placement)
        self.reserve(placement.widest.instructions)

    def place_across(self, caller: "Placer", call: Instruction) -> Placement | None:
        """For a helper whose last dropout begins a pattern that its caller ends. It gives the caller's part."""
        returned = self.method.returned
        last = returned and self._link_making(origin_of(returned))
        if not last or type(last.step) is not DropoutStep:
            return None
        own, rest = [*self._links_before(last), last], caller.links_after(call)
        for match in matches([each.step for each in own + rest], len(own) - 1):
            if match.stop <= len(own):
                return None
            window = caller._window(rest[: match.stop - len(own)], after=call)
            if window and (placement := self._placement(match, own, is_continued=True)):
                self.place(placement)
                return Placement(window)
        return None

    def place_within(self, dropout: Link) -> None:
        before = self._links_before(dropout)
        links = [*before, dropout, *self.links_after(dropout.operation.result)]
        for match in matches([each.step for each in links], len(before)):
            if placement := self._placement(match, links, is_continued=False):
                return self.place(placement)

    def helpers(self) -> list[tuple[types.FunctionType, list[Instruction]]]:
        """The module's other methods that this one names, and their calls."""
        found = [(each, path) for path in self.method.own_attributes for each in self.lookup.at(path)]
        methods = [(each.__func__, path) for each, path in found if type(each) is types.MethodType]
        return [
            (function, self.method.calls.get(path, []))
            for function, path in methods
            if type(function) is types.FunctionType
            and function is not getattr(torch.nn.Module, function.__name__, None)
        ]
