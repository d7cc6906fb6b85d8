"""A fused op on stock's mask, which is what `fuse` calls."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from gems_dropout.ops.common.redrawing import Redrawing
from gems_dropout.ops.common.structs import Struct
from gems_dropout.ops.fused.description import BackwardCall, Drop, ForwardCall, FusedOp, Results, results_by_formula
from gems_dropout.ops.fused.planning import MaskSource, plan_fused
from gems_dropout.rng.mask import Mask, State
from gems_dropout.rng.stock_stream import StockPattern, draw_fused
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.plan import Counter, Draft, Draw, Plan, TensorSpec
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.stock.clearance import cleared_revision
from gems_dropout.stock.table import OPS
from gems_dropout.tiling.strides import preserved_strides

bytes_not_saved = Counter()  # by all fused calls, at the least


class StandingIn(NamedTuple):
    """A call, and the tensor that stock would have dropped. Its dtype and layout decide the mask."""

    call: ForwardCall
    dropped: TensorSpec
    source: Callable[[TensorSpec, float], MaskSource] | None = None  # of that tensor and p, if it is not `F.dropout`
    spares_dropped: bool = False  # Stock saves that tensor too, and the call saves nothing in its place.


class _StocksDraw:
    def __init__(self, dropped: TensorSpec, p: float) -> None:
        self._dropped, self._p, self._scale = dropped, p, 1 / (1 - p)
        self._redraw: Redrawing | None = None

    def draw(self, draft: Draft, *, is_needed_again: bool) -> Mask:
        if not self._p:
            return Mask(StockPattern(self._dropped.strides, threads=1), State())
        dropped, revision = self._dropped, cleared_revision(OPS["dropout"], draft, self._dropped)
        mask = draw_fused(draft, dropped, 1 - self._p, revision, is_needed_again=is_needed_again)
        self._device = draft.device
        if is_needed_again:
            self._redraw = Redrawing(mask, dropped.shape, preserved_strides(dropped.shape, dropped.strides))
        return mask._replace(scale=self._scale)

    def backward(self, call: BackwardCall, draw: Draw, *held: torch.Tensor) -> Results[torch.Tensor]:
        keep = self._redraw(draw, self._device, *held) if self._redraw else None
        return results_by_formula(call, Drop(keep, self._scale))


def on_stocks_mask(
    name: str, op: FusedOp, operands: type[Struct], *, masks: Collection[str] = ()
) -> Callable[..., Any]:
    """A function of p and, by name, the fields of `operands`, a struct whose `as_call(device)` gives a `StandingIn`.

    It gives the op's results, or `Declined`. The fields that are `masks` may hold bools.
    """

    def decide(generator: None, p: float, *fields: object) -> Plan:
        named = zip(operands.__match_args__, fields, strict=True)
        tensors = {name: each for name, each in named if isinstance(each, torch.Tensor)}
        input, *others = tensors.values()
        if any(each.dtype not in FLOAT_TYPES for name, each in tensors.items() if name not in masks) or not input.dim():
            raise Declined("its tensors are not of a floating-point dtype, or have no rows")
        if any(each.device != input.device for each in others):
            raise Declined("its tensors are on several devices")
        draft, (_, _, *specs) = draft_for(generator, p, *fields)
        call, dropped, source, spares_dropped = operands(*specs).as_call(draft.device)  # type: ignore[attr-defined]
        # Both passes of a reentrant checkpoint have to round alike.
        plan = plan_fused(op, draft, call, (source or _StocksDraw)(dropped, p), always_alike=True)
        has_mask = plan.derivative and p and source is None and not in_checkpoint()  # There stock saves none either.
        spared = dropped.numel * (1 + spares_dropped * dropped.dtype.itemsize)
        return plan._replace(tallies=((bytes_not_saved, spared),)) if has_mask else plan

    planned = PlannedFunction(f"fused {name}", decide, counted=())  # The fusion report shows why a call was declined.
    # A warm call is spared making the struct.
    fields = ", ".join(operands.__match_args__)
    fused = eval(f"lambda p, *, {fields}: call(None, p, {fields})", {"call": planned.__call__, "__name__": __name__})
    fused.__name__ = name.replace(", ", "_").replace(" ", "_").lower()  # as a graph shows it
    return fused
