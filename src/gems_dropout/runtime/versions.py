"""Follows a tensor's version, which in-place operations raise, without keeping its memory."""

import functools
from collections.abc import Callable

import torch

from gems_dropout.runtime.private.torch_private import version
from gems_dropout.runtime.replayers.native import loading


def version_counter(tensor: torch.Tensor) -> Callable[[], int]:
    if loading.module is not None:
        return loading.module.VersionCounter(tensor)
    alias = tensor.detach()
    alias.data = tensor.new_empty(0)  # This keeps the shared version counter.
    return functools.partial(version, alias)
