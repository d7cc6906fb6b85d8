"""Runs one branch of stochastic depth on the samples that will be kept."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gems_dropout.fusion.patterns.drop_path import joined
from gems_dropout.fusion.records import Shortfall
from gems_dropout.fusion.skipping.proofs import Branch
from gems_dropout.fusion.skipping.subsets import Subset
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.targets import is_capturing, target
from gems_dropout.stock.foresight import NextDraw
from gems_dropout.stock.sample_masks import RECIPES

MAX_SIZES = 256  # for which one branch's proof is remembered

_NOTHING_TO_SPARE = Declined("too few samples are dropped")


def computes_all(cause: str) -> Shortfall:
    return Shortfall(f"it computes its dropped samples, because {cause}")


class Skipper:
    """If it declines, nothing has been drawn or computed."""

    def __init__(self, branch: Branch, dtype: torch.dtype) -> None:
        """`dtype` is that of the draw."""
        self._branch, self._dtype = branch, dtype
        self._by_sizes: dict[tuple, Callable[..., tuple[Tensor, Tensor]] | Shortfall] = {}  # the oldest first

    def _on_subsets(self, inputs: Sequence[Any], residual: Tensor) -> Callable[..., tuple[Tensor, Tensor]] | Shortfall:
        sized = [each for each in inputs if not isinstance(each, float)]
        sizes = [(each.shape, each is residual) if isinstance(each, Tensor) else each for each in sized]
        if (found := self._by_sizes.get(key := (residual.shape, *sizes))) is None:
            try:
                found = self._branch.on_subsets(inputs, residual)
            except Declined as declined:
                found = computes_all(declined.reason)
            # Another thread may be reading the old ones.
            self._by_sizes = dict([*self._by_sizes.items(), (key, found)][-MAX_SIZES:])
        return found

    def branch_on_kept_samples(
        self, *, inputs: Sequence[Any], residual: Tensor, p: float, recipe: str, scale: Tensor | None, **added: bool
    ) -> Any:
        device, batch = residual.device, len(residual)
        if not target.serves(residual):
            return NOT_PLAIN
        if is_capturing(device):
            return computes_all("a CUDA graph is being captured")
        if isinstance(run := self._on_subsets(inputs, residual), Declined):
            return run
        draw = NextDraw(device, RECIPES[recipe], self._dtype, p, batch)
        try:
            is_kept = draw.kept()
        except Declined as declined:
            return computes_all(declined.reason)
        if (is_kept.all() and not self._branch.compiler) or not draw.make():
            return _NOTHING_TO_SPARE
        subset = Subset.of(is_kept, device)
        part, residual = run(*inputs, len(subset.taken), subset, residual)
        places = {"slots": subset.slots, "samples": subset.samples}
        result = joined(p, input=part, residual=residual, scale=scale, recipe=recipe, **places, **added)
        if type(result) is not Declined:
            return result
        scaled = part if scale is None else part * scale
        return residual + subset.spread(scaled * RECIPES[recipe].scale(p, self._dtype))
