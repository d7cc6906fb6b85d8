"""Arguments by name, which hold tensors when a call is run and their specs when it is planned."""

import abc
from collections.abc import Iterable
from typing import TypeVar

import torch

from gems_dropout.runtime.plan import TensorSpec

T = TypeVar("T", bound=torch.Tensor | TensorSpec)
_Same = TypeVar("_Same", bound="Struct")


class Struct(abc.ABC):  # noqa: B024
    """The base of a dataclass."""

    def flat(self) -> Iterable[object]:
        """The fields in order, as a replayer takes them."""
        return self.__dict__.values()

    def replaced(self: _Same, **fields: object) -> _Same:
        return type(self)(**{**self.__dict__, **fields})
