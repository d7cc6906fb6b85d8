"""The plan of a dropout on stock's stream. Its backward draws the mask again, or reads what stock would save."""

import dataclasses
import enum
import functools
from typing import NamedTuple, Protocol

import torch

from gems_dropout.ops.common.elementwise import write_mask
from gems_dropout.ops.common.scaling import Arithmetic, Scale, scale_by_stored
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock_stream import Revision, StockPattern
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Ints, Plan, Rebuild, TensorSpec, as_int64
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.planned_function import PlannedFunction, from_planner


class Keeps(enum.Enum):
    """What a call leaves for backward."""

    NOTHING = enum.auto()
    DRAW = enum.auto()
    STOCKS_TENSOR = enum.auto()  # A checkpoint matches saved tensors by position, and stock may recompute them.


class Serving(NamedTuple):
    """What the planner of an aten op is told beside aten's arguments."""

    revision: Revision
    keeps: Keeps


@dataclasses.dataclass(eq=False)
class Redrawing:
    """Gives an earlier call's mask as a bool tensor with this layout."""

    mask: Mask
    shape: Ints
    strides: Ints

    @functools.cached_property
    def _by_kernel(self) -> PlannedFunction:
        mask, layout = self.mask, (self.shape, self.strides)

        def plan(draft: Draft, on_device: TensorSpec, *held: TensorSpec) -> Plan:
            return draft.finish(write_mask(draft, mask.again(*held), draft.empty(torch.bool, *layout)))

        return from_planner("mask", plan)

    def __call__(self, draw: Draw, device: torch.device, *held: torch.Tensor) -> torch.Tensor:
        """It is real memory, whatever mode is active."""
        with torch_private.modes_suspended():
            if isinstance(self.mask.pattern, StockPattern):  # Only attention's own kernels draw SDPA's other streams.
                keep = self._by_kernel(draw, torch.empty(0, device=device), *held)
                if type(keep) is not Declined:
                    return keep
            seed, offset = held[0] if held else torch.tensor([*map(as_int64, draw[:2])], device=device)
            keep = self.mask.pattern.plain_keep(self.shape, self.mask.state.threshold, seed, offset)
            return keep.new_empty_strided(self.shape, self.strides).copy_(keep)


class StocksTensor(Protocol):
    """The mask or noise that stock saves, and the derivative that it takes from that."""

    @property
    def layout(self) -> tuple[Ints, Ints]:
        """Its shape and strides."""

    @property
    def scale(self) -> float:
        """Of a kept element's gradient."""

    @property
    def missing_scale(self) -> float:
        """The part of `scale` that the tensor does not hold."""

    def from_mask(self, keep: torch.Tensor) -> torch.Tensor: ...

    def gradient_strides(self, grad: TensorSpec) -> Ints: ...

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor: ...


class _Dropped(NamedTuple):
    mask: Mask
    arithmetic: Arithmetic
    stocks: StocksTensor
    output_strides: Ints
    redraw: Redrawing

    def plan_backward(self, draft: Draft, grad: TensorSpec, *held: TensorSpec) -> Plan:
        output = draft.empty(grad.dtype, grad.shape, self.stocks.gradient_strides(grad))
        return draft.finish(Scale(self.stocks.scale).apply(draft, self.mask.again(*held), output, grad))

    def backward(self, draw: Draw, grad: torch.Tensor, *held: torch.Tensor) -> list[torch.Tensor]:
        """Stock's own derivative, which suits any gradient."""
        return [self.stocks.derivative(grad, self.stocks.from_mask(self.redraw(draw, grad.device, *held)))]

    def plan_rebuild(self, draft: Draft, input: TensorSpec, *held: TensorSpec) -> Plan:
        output = draft.empty(input.dtype, input.shape, self.output_strides)
        return draft.finish(self.arithmetic.apply(draft, self.mask.again(*held), output, input))

    def rebuild(self, draw: Draw, input: torch.Tensor, *held: torch.Tensor) -> torch.Tensor:
        return self.arithmetic.formula(self.redraw(draw, input.device, *held), input)


def plan_redrawn(
    draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec, *, arithmetic: Arithmetic, stocks: StocksTensor
) -> Plan:
    arithmetic.apply(draft, mask, output, input)
    call = _Dropped(mask, arithmetic, stocks, output.strides, Redrawing(mask, *stocks.layout))
    derivative = Derivative((input,), (output,), mask.held, call.plan_backward, call.backward)
    return draft.finish(
        output,
        written=input if output is input else None,
        derivative=derivative if input.needs_grad else None,
        rebuild=None if output is input else Rebuild(input, mask.held, call.plan_rebuild, call.rebuild),
    )


def derivative_by_stored(input: TensorSpec, output: TensorSpec, saved: TensorSpec, stocks: StocksTensor) -> Derivative:
    def plan(draft: Draft, grad: TensorSpec, saved: TensorSpec) -> Plan:
        output = draft.empty(grad.dtype, grad.shape, stocks.gradient_strides(grad))
        return draft.finish(scale_by_stored(draft, saved, output, grad, stocks.missing_scale))

    return Derivative((input,), (output,), (saved,), plan, lambda draw, grad, saved: [stocks.derivative(grad, saved)])
