"""What the analysis of one module gives."""

import dataclasses
from collections.abc import Callable
from typing import Any

from gems_dropout.fusion.records import Record

MakeTwin = Callable[[Record], Callable[..., object]]


@dataclasses.dataclass
class Fusion:
    """A module's patterns, or else the reason why it has none. With neither, it holds no dropout.

    It may have twins even so, for attention that it is not expected to write out.
    """

    patterns: tuple[str, ...] = ()
    reason: str | None = None
    twins: dict[Any, MakeTwin] = dataclasses.field(default_factory=dict)  # by the function that each stands in for
