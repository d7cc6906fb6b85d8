"""`aten::dropout` and `dropout_`, and the two forms that return their mask: `native_dropout` and `_fused_dropout`."""

import functools
from typing import NamedTuple

import torch

from gems_dropout.ops.common import elementwise
from gems_dropout.ops.common.launching import Launcher, check_atens_p, check_input
from gems_dropout.ops.common.noise import NoiseOp, per_element, rounded_scale
from gems_dropout.ops.common.redrawing import Keeps, Serving, derivative_by_stored, plan_redrawn
from gems_dropout.ops.common.scaling import Scale
from gems_dropout.rng.mask import State
from gems_dropout.rng.stock_stream import draw_fused
from gems_dropout.runtime.floats import arithmetic_type, choose, rounded
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Ints, Plan, TensorSpec
from gems_dropout.tiling.strides import suggested_strides
from gems_dropout.tiling.vectors import Layout, Route, load, store


@triton.jit
def native_dropout_kernel(
    output_ptr: tl.tensor,
    input_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    scale: tl.tensor,
    state: State,
    route: Route,
    output_layout: Layout,
    input_layout: Layout,
) -> None:
    tile = route.tile(route.geometry)
    value = load(input_ptr, tile, input_layout)
    keep = route.keep(state, route.geometry)
    store(output_ptr, tile, output_layout, value * choose(keep, scale, 0.0, value.dtype))
    store(mask_ptr, tile, output_layout, keep)


@functools.lru_cache(maxsize=1024)
def forward_scale(keep_probability: float, dtype: torch.dtype) -> float:
    """Stock's forward rounds the probability before it divides, and its backward does not."""
    return 1 / rounded(keep_probability, arithmetic_type(dtype))


class _StocksMask(NamedTuple):
    layout: tuple[Ints, Ints]
    scale: float

    @property
    def missing_scale(self) -> float:
        return self.scale

    def from_mask(self, keep: torch.Tensor) -> torch.Tensor:
        return keep

    def gradient_strides(self, grad: TensorSpec) -> Ints:
        return suggested_strides(grad.shape, grad.strides)

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            return grad * (saved.to(grad.dtype) * self.scale)
        return torch.ops.aten.native_dropout_backward(grad, saved.bool(), self.scale)


def _plan_with_mask(
    draft: Draft, serving: Serving, input: TensorSpec, keep_probability: float, mask_type: torch.dtype
) -> Plan:
    output = elementwise.empty_like(draft, input)
    mask = draft.empty(mask_type, output.shape, output.strides)
    if input.numel:
        drawn = draw_fused(draft, input, keep_probability, serving.revision)
        scale = forward_scale(keep_probability, input.dtype)
        elementwise.launch(draft, native_dropout_kernel, drawn, (output, input), mask, scale)
    if serving.keeps is Keeps.NOTHING:
        return draft.finish(output, mask)
    stocks = _StocksMask((mask.shape, mask.strides), 1 / keep_probability)
    return draft.finish(output, mask, derivative=derivative_by_stored(input, output, mask, stocks))


def plan_native_dropout(draft: Draft, serving: Serving, input: TensorSpec, p: float, train: bool | None) -> Plan:
    return _plan_with_mask(draft, serving, input, 1 - p, torch.bool)


def plan_legacy_dropout(draft: Draft, serving: Serving, input: TensorSpec, p: float, generator: object = None) -> Plan:
    return _plan_with_mask(draft, serving, input, p, torch.uint8)


def plan_dropout(draft: Draft, serving: Serving, input: TensorSpec, p: float, train: bool) -> Plan:
    if serving.keeps is Keeps.STOCKS_TENSOR:
        plan = plan_native_dropout(draft, serving, input, p, train)
        return plan._replace(results=plan.results[:1])
    mask = draw_fused(draft, input, 1 - p, serving.revision, is_needed_again=serving.keeps is Keeps.DRAW)
    output, arithmetic = elementwise.empty_like(draft, input), Scale(forward_scale(1 - p, input.dtype))
    stocks = _StocksMask((output.shape, output.strides), 1 / (1 - p))
    return plan_redrawn(draft, mask, output, input, arithmetic=arithmetic, stocks=stocks)


# In place, stock draws by another pattern and rounds the scale.
DROPOUT_ = NoiseOp("dropout_", per_element, rounded_scale)
_native_dropout = Launcher("native_dropout", plan_native_dropout)
_legacy_dropout = Launcher("_fused_dropout", plan_legacy_dropout)


def dropout(input: torch.Tensor, p: float, train: bool | None = True) -> tuple[torch.Tensor, torch.Tensor]:
    """`aten::native_dropout`: the output and its bool mask. `train=None` trains."""
    check_atens_p(p)
    check_input("input", input)
    if train is not None and not train:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    if p == 1:
        return input.clone().zero_(), torch.zeros_like(input, dtype=torch.bool)
    return _native_dropout(input, float(p), True)


def dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Drop elements of `input` in place."""
    return DROPOUT_(input, p, train)


def _fused_dropout(
    input: torch.Tensor, p: float, generator: torch.Generator | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The older form: the output and its uint8 mask. Here `p` is the probability of *keeping* an element."""
    if not 0 < p <= 1:
        raise RuntimeError(f"the keep probability p has to be above 0 and at most 1, but got {p}")
    check_input("input", input)
    if generator is not None and generator.device.type != input.device.type:
        raise RuntimeError(f"generator is on {generator.device}, but input is on {input.device}")
    return _legacy_dropout(input, float(p), generator, generator=generator)
