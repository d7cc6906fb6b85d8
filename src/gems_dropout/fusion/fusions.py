"""What the analysis of one module takes and gives."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.fusion.records import Record
from gems_dropout.fusion.settings import Settings

MakeTwin = Callable[[Record], Callable[..., object]]
Keys = tuple[str | None, ...]  # from a module to a child or further, where None stands for any item


class Ending(NamedTuple):
    """A function returns a dropout's result, and this twin of it can go on with its caller's steps."""

    function: Any
    make_twin: MakeTwin
    kind: type  # of the dropout's step
    is_item: bool = False  # That result is the first of a tuple.
    keys: Keys = ()  # of the module that holds the dropout


class Context(NamedTuple):
    settings: Settings
    ending_of: Callable[[torch.nn.Module], Ending | None]  # a child


@dataclasses.dataclass
class Fusion:
    """A module's patterns, or else the reason why it has none. With neither, it holds no dropout.

    It may have twins even so, for attention that it is not expected to write out.
    """

    patterns: tuple[str, ...] = ()
    reason: str | None = None
    twins: dict[Any, MakeTwin] = dataclasses.field(default_factory=dict)  # by the function that each stands in for
    ending: Ending | None = None  # of its `forward`
    joined: tuple[Keys, ...] = ()  # the modules in whose endings its patterns begin
    why_whole: str | None = None  # one of its branches cannot leave out dropped samples

    @property
    def needs_mark(self) -> bool:
        return bool(self.twins or self.ending)
