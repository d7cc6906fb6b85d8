"""Recognises a cast of a dropout's output, which is what a matmul saves under autocast."""

from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.recompute.sightings import Sighting
from gems_dropout.recompute.stand_ins import Recipe
from gems_dropout.runtime.private import torch_private

_RECIPE = "gems_dropout recipe"
_RESHAPES = frozenset({"ViewBackward0", "UnsafeViewBackward0"})


def mark(output: torch.Tensor, input: torch.Tensor, recipe: Recipe) -> bool:
    """Make the output's casts known by their graph. False unless the input, which is larger, is held anyway."""
    if input.element_size() == 2 or not torch_private.producer_saves(torch_private.base_of(input)):
        return False
    node: Any = output.grad_fn
    if node is None:
        return False
    node.metadata[_RECIPE] = recipe
    return True


def recipe_for_cast(tensor: torch.Tensor, when_freed: Callable[..., object]) -> Recipe | None:
    """For an untouched cast of a marked output, or a view of one."""
    cast = torch_private.base_of(tensor)
    node: Any = cast.grad_fn
    if node is None or type(node).__name__ != "ToCopyBackward0" or torch_private.version(cast):
        return None
    node = node.next_functions[0][0]
    while node is not None and type(node).__name__ in _RESHAPES:
        node = node.next_functions[0][0]
    source: Recipe | None = node and node.metadata.get(_RECIPE)
    input = None if source is None else source.input.memory()
    if source is None or input is None or source.output.changed or input.device != cast.device:
        return None
    return Recipe(source.op, source.input, Sighting(cast, when_freed), source.remake)
