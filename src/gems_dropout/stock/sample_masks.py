"""Stochastic depth's masks. They come from the very ops that each library draws them with, so no self-check is due."""

from typing import NamedTuple

import torch

from gems_dropout.ops.fused.description import BackwardCall, Drop, Results, results_by_formula
from gems_dropout.rng.mask import Mask, State, reading_state
from gems_dropout.rng.stored import SamplePattern
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import rounded
from gems_dropout.runtime.plan import AtenCall, Draft, Draw, TensorSpec, Unsigned
from gems_dropout.runtime.private.torch_private import is_plain_thread


class Recipe(NamedTuple):
    """Each number is drawn in the dropped tensor's dtype, and keeps its sample if it is at least 1."""

    is_bernoulli: bool  # Otherwise it is uniform, plus the probability of keeping.
    rescales: bool = True
    is_per_sample: bool = True  # Otherwise one number decides for the whole batch.

    def count(self, batch: int) -> int:
        return batch if self.is_per_sample else 1

    def scale(self, p: float, dtype: torch.dtype) -> float:
        if not self.rescales:
            return 1.0
        return rounded(1 / (1 - p), dtype) if self.is_bernoulli else 1 / (1 - p)

    def calls(self, numbers: TensorSpec, p: float) -> list[AtenCall]:
        if self.is_bernoulli:
            return [AtenCall("bernoulli_", "float", {"self": numbers, "p": 1 - p})]
        return [
            AtenCall("uniform_", "", {"self": numbers}),
            AtenCall("add_", "Scalar", {"self": numbers, "other": 1 - p}),
        ]

    def drawn(self, numbers: torch.Tensor, p: float, generator: torch.Generator | None = None) -> torch.Tensor:
        """The same calls, without a plan."""
        if self.is_bernoulli:
            return numbers.bernoulli_(1 - p, generator=generator)
        return numbers.uniform_(generator=generator).add_(1 - p)


# By name, since a planned call's arguments are plain values.
RECIPES = {
    "bernoulli": Recipe(is_bernoulli=True),
    "unscaled": Recipe(is_bernoulli=True, rescales=False),
    "batch": Recipe(is_bernoulli=True, is_per_sample=False),
    "floor": Recipe(is_bernoulli=False),
}


class SampleDraw:
    """With `is_applied`, the input has lost its dropped samples already, and the rest is only scaled."""

    def __init__(self, recipe: str, dropped: TensorSpec, p: float, *, is_applied: bool = False) -> None:
        self._recipe, self._dropped, self._p, self._is_applied = RECIPES[recipe], dropped, p, is_applied
        self._scale = self._recipe.scale(p, dropped.dtype)

    def draw(self, draft: Draft, *, is_needed_again: bool) -> Mask:
        if not is_plain_thread():
            raise Declined(reasons.TRANSFORM)
        batch, *rest = self._dropped.shape
        pattern = SamplePattern((int(self._recipe.is_per_sample or self._is_applied), *[0] * len(rest)))
        if self._is_applied:
            return Mask(pattern, State(), scale=self._scale)
        numbers = draft.empty(self._dropped.dtype, (self._recipe.count(batch),), (1,))
        draft.launches += self._recipe.calls(numbers, self._p)
        return Mask(pattern, reading_state(Unsigned(1), numbers), (numbers,), self._scale)

    def backward(self, call: BackwardCall, draw: Draw, *held: torch.Tensor) -> Results[torch.Tensor]:
        keep = (held[0] >= 1).view(-1, *[1] * (len(self._dropped.shape) - 1)) if held else None
        return results_by_formula(call, Drop(keep, self._scale))
