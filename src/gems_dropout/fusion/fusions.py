"""What the analysis of one module takes and gives."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.droppings import Dropping, Keys
from gems_dropout.fusion.records import Record
from gems_dropout.fusion.settings import Settings
from gems_dropout.fusion.steps import DropStep

MakeTwin = Callable[[Record], Callable[..., object]]


class Ending(NamedTuple):
    """A function returns a dropout's result, and this twin of it can go on with its caller's steps."""

    function: Any
    make_twin: MakeTwin
    step: DropStep  # as it was guessed
    is_item: bool = False  # That result is the first of a tuple.
    keys: Keys = ()  # of the module that holds the dropout
    call: object = None  # the dropout's instruction


class Context(NamedTuple):
    settings: Settings
    ending_of: Callable[[torch.nn.Module], Ending | None]  # a child


@dataclasses.dataclass
class Fusion:
    """A module may have twins without patterns, for attention that it is not expected to write out."""

    patterns: tuple[str, ...] = ()
    reason: str | None = None  # why the module as a whole is not fused
    droppings: tuple[Dropping, ...] = ()
    twins: dict[Any, MakeTwin] = dataclasses.field(default_factory=dict)  # by the function that each stands in for
    ending: Ending | None = None  # of its `forward`
    joined: tuple[Keys, ...] = ()  # the modules in whose endings its patterns begin
    why_whole: str | None = None  # one of its branches cannot leave out dropped samples

    @property
    def needs_mark(self) -> bool:
        return bool(self.twins or self.ending)

    def enter_into(self, record: Record) -> Record:
        record.patterns, record.reason, record.droppings = self.patterns, self.reason, self.droppings
        record.why_whole = {None: self.why_whole} if self.why_whole else {}
        return record
