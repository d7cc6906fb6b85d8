"""Arguments by name, which hold tensors when a call is run and their specs when it is planned."""

import abc
from collections.abc import Iterable
from typing import ClassVar, TypeVar

import torch

from gems_dropout.runtime.plan import TensorSpec

T = TypeVar("T", bound=torch.Tensor | TensorSpec)
_Same = TypeVar("_Same", bound="Struct")


class Struct(abc.ABC):  # noqa: B024
    """The base of a dataclass."""

    __match_args__: ClassVar[tuple[str, ...]] = ()  # The fields' names. PyTorch 2.11 cannot trace `__dict__`.

    def flat(self) -> Iterable[object]:
        """The fields in order, as a replayer takes them."""
        return self.__dict__.values()

    def replaced(self: _Same, **fields: object) -> _Same:
        return type(self)(*[fields.get(name, getattr(self, name)) for name in self.__match_args__])
