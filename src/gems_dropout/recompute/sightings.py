"""Remembers a tensor without keeping its memory alive."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.runtime.private.torch_private import version
from gems_dropout.runtime.versions import version_counter
from gems_dropout.tiling.strides import Ints


class View(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    offset: int
    shape: Ints
    strides: Ints

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Sighting:
    """A tensor as it was at one moment."""

    def __init__(self, tensor: torch.Tensor, when_freed: Callable[..., object] | None = None) -> None:
        storage = tensor.untyped_storage()
        self.view, self.storage = View.of(tensor), weakref.ref(storage, when_freed)
        self.nbytes, self._address = storage.nbytes(), storage.data_ptr()
        self._version, self._version_now = version(tensor), version_counter(tensor)

    @property
    def changed(self) -> bool:
        """Whether it has since been written in place."""
        return self._version_now() != self._version

    def memory(self) -> torch.UntypedStorage | None:
        """Its storage, unless that is gone or was resized, which is how some trainers free a tensor."""
        storage = self.storage()
        is_intact = storage is not None and (storage.nbytes(), storage.data_ptr()) == (self.nbytes, self._address)
        return storage if is_intact else None
