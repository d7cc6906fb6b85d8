"""Opens the pickled fused models of format 2, which name this file and its function."""

from collections.abc import Callable

import torch

from gems_dropout.fusion.entries import MARK, forward_of, give_entry
from gems_dropout.fusion.marks import owner_of, restore_mark


def revive(constructor: Callable[..., torch.nn.Module], arguments: tuple) -> torch.nn.Module:
    module = constructor(*arguments)
    give_entry(forward_of(type(module)))
    vars(module)[MARK] = restore_mark(*owner_of(type(module)), name="", settings={})
    return module
