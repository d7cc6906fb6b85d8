"""`aten::dropout`, with a backward that regenerates the mask."""

from typing import NamedTuple

import torch

from gems_dropout.ops.elementwise import Scale, empty_like, write_mask
from gems_dropout.ops.native_dropout import forward_scale, plan_with_mask
from gems_dropout.ops.redrawn import Keeps, plan_redrawn, saving
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock import Revision, draw_fused
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.tiling.strides import Ints, suggested_strides


class _StocksMask(NamedTuple):
    input: TensorSpec
    scale: float

    @property
    def missing_scale(self) -> float:
        return self.scale

    def write(self, draft: Draft, mask: Mask) -> TensorSpec:
        return write_mask(draft, mask, empty_like(draft, self.input, torch.bool))

    def gradient_strides(self, grad: TensorSpec) -> Ints:
        return suggested_strides(grad.shape, grad.strides)

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            return grad * (saved.to(grad.dtype) * self.scale)
        return torch.ops.aten.native_dropout_backward(grad, saved, self.scale)


def plan_dropout(draft: Draft, input: TensorSpec, p: float, *, revision: Revision, keeps: Keeps) -> Plan:
    stocks = _StocksMask(input, 1 / (1 - p))
    if keeps is Keeps.STOCKS_TENSOR:
        plan = plan_with_mask(draft, input, 1 - p, torch.bool, revision)
        assert plan.results[1]
        return saving(plan, input, plan.results[1], stocks)
    mask = draw_fused(draft, input, 1 - p, revision, is_needed_again=keeps is Keeps.DRAW)
    arithmetic = Scale(forward_scale(1 - p, input.dtype))
    return plan_redrawn(draft, mask, empty_like(draft, input), input, arithmetic=arithmetic, stocks=stocks)
