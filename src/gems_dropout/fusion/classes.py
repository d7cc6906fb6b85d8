"""Opens the pickled fused models of format 2, which name this file and its function."""

from collections.abc import Callable

import torch

from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.marks import admit, new_mark
from gems_dropout.fusion.records import Record


def revive(constructor: Callable[..., torch.nn.Module], arguments: tuple) -> torch.nn.Module:
    module = constructor(*arguments)
    admit(type(module))
    vars(module)[MARK] = new_mark(type(module), Record())
    return module
