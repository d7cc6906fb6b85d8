"""The plan of a dropout whose backward draws its mask again, or where that must be, reads what stock would save."""

import enum
import functools
from typing import NamedTuple, Protocol

import torch

from gems_dropout.ops.elementwise import Alpha, Scale
from gems_dropout.ops.masked import scale_by_stored
from gems_dropout.rng.mask import Mask
from gems_dropout.runtime.plan import Derivative, Draft, Draw, Plan, Rebuild, TensorSpec
from gems_dropout.runtime.planned import redraw
from gems_dropout.tiling.strides import Ints


class Keeps(enum.Enum):
    """What a call leaves for backward."""

    NOTHING = enum.auto()
    DRAW = enum.auto()
    STOCKS_TENSOR = enum.auto()  # A checkpoint matches saved tensors by position, and stock may recompute them.


class StocksTensor(Protocol):
    """The mask or noise that stock saves, and the derivative that it takes from that."""

    @property
    def scale(self) -> float:
        """Of a kept element's gradient."""

    @property
    def missing_scale(self) -> float:
        """The part of `scale` that the tensor does not hold."""

    def write(self, draft: Draft, mask: Mask) -> TensorSpec: ...

    def gradient_strides(self, grad: TensorSpec) -> Ints: ...

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor: ...


class _Redrawn(NamedTuple):
    mask: Mask
    arithmetic: Scale | Alpha
    stocks: StocksTensor
    output_strides: Ints

    def plan_backward(self, draft: Draft, grad: TensorSpec, *held: TensorSpec) -> Plan:
        output = draft.empty(grad.dtype, grad.shape, self.stocks.gradient_strides(grad))
        return draft.finish(Scale(self.stocks.scale).apply(draft, self.mask.again(*held), output, grad))

    def plan_rebuild(self, draft: Draft, input: TensorSpec, *held: TensorSpec) -> Plan:
        output = draft.empty(input.dtype, input.shape, self.output_strides)
        return draft.finish(self.arithmetic.apply(draft, self.mask.again(*held), output, input))

    def plan_stocks_tensor(self, draft: Draft, on_device: TensorSpec, *held: TensorSpec) -> Plan:
        return draft.finish(self.stocks.write(draft, self.mask.again(*held)))

    def formula(self, draw: Draw, grad: torch.Tensor, *held: torch.Tensor) -> list[torch.Tensor]:
        """Stock's own derivative, which suits any gradient."""
        return [self.stocks.derivative(grad, redraw(self.plan_stocks_tensor, draw, grad.device, *held))]


def plan_redrawn(
    draft: Draft, mask: Mask, output: TensorSpec, input: TensorSpec, *, arithmetic: Scale | Alpha, stocks: StocksTensor
) -> Plan:
    arithmetic.apply(draft, mask, output, input)
    call, held, is_inplace = _Redrawn(mask, arithmetic, stocks, output.strides), mask.held, output is input
    return draft.finish(
        output,
        written=input if is_inplace else None,
        derivative=Derivative((input,), (output,), held, call.plan_backward, call.formula)
        if input.needs_grad
        else None,
        rebuild=None if is_inplace else Rebuild(call.plan_rebuild, input, held),
    )


def _plan_stored_backward(stocks: StocksTensor, draft: Draft, grad: TensorSpec, saved: TensorSpec) -> Plan:
    output = draft.empty(grad.dtype, grad.shape, stocks.gradient_strides(grad))
    return draft.finish(scale_by_stored(draft, saved, output, grad, stocks.missing_scale))


def saving(plan: Plan, input: TensorSpec, saved: TensorSpec, stocks: StocksTensor) -> Plan:
    """The plan, whose first result is the output, with a backward that reads `saved`."""
    output = plan.results[0]
    assert output
    derivative = Derivative(
        inputs=(input,),
        outputs=(output,),
        saved=(saved,),
        plan=functools.partial(_plan_stored_backward, stocks),
        formula=lambda draw, grad, saved: [stocks.derivative(grad, saved)],
    )
    return plan._replace(results=(output,), derivative=derivative, rebuild=None)
