"""Changes modules' classes in place."""

from collections.abc import Iterable

import torch


def adopt(model: torch.nn.Module, subclasses: Iterable[type]) -> None:
    """Give each module whose class is the last base of one of `subclasses` that subclass."""
    replacements = {subclass.__bases__[-1]: subclass for subclass in subclasses}
    for module in model.modules():
        # Changing the class keeps hooks, flags and every reference to the module.
        module.__class__ = replacements.get(type(module), type(module))
