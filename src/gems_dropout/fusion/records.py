"""What the report says of each module that `fuse` has seen. A record leads to no module, class or function."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gems_dropout.fusion.advice import Advice, Obstacle
from gems_dropout.fusion.settings import DEFAULTS, Settings
from gems_dropout.runtime.declining import Declined

GRAPHS_FILE = "<gems_dropout's graph>"  # in a traceback
EXCLUDED = Obstacle.of("it is excluded", Advice.INCLUDE)
NOT_DROPPING = "nothing was dropped, as at p = 0"


class Route(str, enum.Enum):
    FUSED = "fused"
    BACKEND = "backend"  # It is not fused, and runs in Triton if the backend is on.
    STOCK = "stock"  # It is out of the backend's reach too.
    IDLE = "idle"  # It drops nothing.
    PENDING = "pending"  # It has not trained yet.


class Dropping(NamedTuple):
    """One place in a module that drops."""

    place: str
    route: Route
    pattern: str | None = None
    obstacle: str | None = None
    advice: Advice | None = None  # for when its module runs its own code


# What one module within a graph has dropped, given the fused calls that declined in that run.
Outline = Callable[[Mapping[Any, Declined]], tuple[Dropping, ...]]


class NoPattern(Obstacle):
    """A module around the dropout's might have made one, had it been captured."""


class Shortfall(Declined):
    """The report gives its reason even if another pattern then runs."""


@dataclasses.dataclass(eq=False)
class Record:
    name: str = ""  # the module's in the model that was fused
    settings: Settings = DEFAULTS
    is_automatic: bool = False  # `gems-dropout run` has fused it, and the program has not.
    expected: tuple[Dropping, ...] = ()  # from its children and the names in its code
    droppings: tuple[Dropping, ...] | None = None  # in the latest graph that it was part of
    fallback: Dropping | None = None  # the latest whose kernel declined
    reason: str | None = None  # why it last ran its own code
    parents_reason: str | None = None
    fused_calls: int = 0
    unfused_calls: int = 0
    eval_calls: int = 0


records: dict[int, Record] = {}  # by the module's id, for as long as it lives
