"""What is known of each place in a module that drops, before any call."""

import dataclasses
import os

Keys = tuple[str | None, ...]  # from a module to a child or further, where None stands for any item

NO_PATTERN = "no pattern fits what comes before and after it"
INSIDE_ATTENTION = "it drops inside attention's own kernel, such as SDPA's"
INSIDE_AN_RNN = "it drops inside cuDNN's RNN, which is out of reach"


@dataclasses.dataclass(frozen=True)
class Dropping:
    place: str
    obstacle: str | None = None  # None if it is part of a pattern
    is_off: bool = False  # Its p is 0.
    is_atens: bool = True  # It is an op that the backend can serve.
    is_last: bool = False  # Its module returns its result, so that a parent may join it.
    parts: tuple[Keys, ...] = ()  # the children that its pattern needs bare


def place_at(name: str, file: str, line: int) -> str:
    return f"{name} at {os.path.basename(file)}:{line}"


def other_kind(name: str) -> str:
    return f"only torch.nn.Dropout, F.dropout and stochastic depth are fused, and this is {name}"
