"""What the patterns' planners share: the checks that each call needs, and stock's mask over rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.backend.clearance import clearance
from gems_dropout.backend.table import OPS
from gems_dropout.ops.elementwise import empty_like, write_mask
from gems_dropout.ops.rowwise import RowMask
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock import draw_fused
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.plan import Declined, Draft, Draw, Plan, TensorSpec
from gems_dropout.runtime.planned import Planned, redraw
from gems_dropout.runtime.prepared import draft_for


class Unfit(Exception):
    """A planner's reason to leave a call to the module's own code."""


class StockMask(NamedTuple):
    mask: Mask
    dropped: TensorSpec
    scale: float

    @property
    def rows(self) -> RowMask:
        pattern: Any = self.mask.pattern
        return RowMask(self.mask.state, self.scale, pattern, *self.mask.held)

    def dropper(self, draw: Draw, device: torch.device, held: torch.Tensor | None) -> Callable[..., torch.Tensor]:
        """The call's dropout in differentiable operations, for a backward that no kernel takes."""
        keep = redraw(self._plan_mask, draw, device, *[] if held is None else [held])
        return lambda value: value * (keep.to(value.dtype) * self.scale)

    def _plan_mask(self, draft: Draft, on_device: TensorSpec, *held: TensorSpec) -> Plan:
        output = empty_like(draft, self.dropped, torch.bool)
        return draft.finish(write_mask(draft, self.mask.again(*held), output))


class Planning:
    """One kind of call, while it is being decided."""

    def __init__(self, draft: Draft, device: torch.device, p: float) -> None:
        self.draft, self.device, self._p = draft, device, p
        self.is_lasting = True

    def draw(self, dropped: TensorSpec, *, is_needed_again: bool) -> StockMask:
        """Stock's mask depends on the dtype and layout of the tensor that it would drop, which may never be made."""
        outcome, self.is_lasting = clearance(OPS["dropout"], self.draft, self.device, dropped)
        if isinstance(outcome, str):
            raise Unfit(outcome)
        mask = draw_fused(self.draft, dropped, 1 - self._p, outcome, is_needed_again=is_needed_again)
        return StockMask(mask, dropped, 1 / (1 - self._p))


def _decide(planner: Callable[..., Plan], generator: None, p: float, *arguments: Any) -> Plan | Declined:
    input, *others = tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if any(each.dtype not in FLOAT_TYPES for each in tensors) or not input.dim():
        return Declined("its tensors are not of a floating-point dtype, or have no rows")
    if any(each.device != input.device for each in others):
        return Declined("its tensors are on several devices")
    draft, _, _, *described = draft_for(generator, p, *arguments)
    planning = Planning(draft, input.device, p)
    try:
        return planner(planning, *described)._replace(is_lasting=planning.is_lasting)
    except Unfit as reason:
        return Declined(str(reason), is_lasting=planning.is_lasting)


def fused_kernel(name: str, planner: Callable[..., Plan]) -> Callable[..., Any]:
    """`planner(planning, input, *rest)` as a function of `(p, input, *rest)`.

    That gives the result, or a reason, or None for tensors that are more than memory on the target.
    """
    return functools.partial(Planned(f"gems_dropout::fused {name}", functools.partial(_decide, planner)), None)
