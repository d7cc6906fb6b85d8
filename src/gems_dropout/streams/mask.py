"""A mask as the few bytes that regenerate it."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import torch

from gems_dropout.tiling.indexing import Scalar
from gems_dropout.tiling.strides import Ints
from gems_dropout.tiling.vectors import Space, Walk


class Pattern(Hashable, Protocol):
    """The part of a mask that depends on shapes alone. It is hashable, so launches are cached by it."""

    @property
    def strides(self) -> Ints:
        """How an element's position in the stream follows from its index; 0 along shared dimensions."""

    @property
    def start(self) -> int:
        """The position of the first element."""

    def walk(self, space: Space) -> Walk: ...


class State(NamedTuple):
    """The scalars that a kernel needs. Each stream uses those that it has."""

    seed: Scalar = 0
    offset: Scalar = 0
    threshold: Scalar = 0


class Mask(NamedTuple):
    pattern: Pattern
    state: State
    source: torch.Tensor | None = None  # the portable stream's key, or a stored mask's bytes
