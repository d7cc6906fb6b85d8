"""What the ops share that stock computes by filling a noise tensor. Outside a checkpoint, that is never made here."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.ops.common import elementwise
from gems_dropout.ops.common.checks import check_writable
from gems_dropout.ops.common.launching import Launcher, check_atens_p, check_input
from gems_dropout.ops.common.redrawing import Keeps, Serving, derivative_by_stored, plan_redrawn
from gems_dropout.ops.common.scaling import Arithmetic, Scale
from gems_dropout.rng.mask import State
from gems_dropout.rng.stock_stream import draw_noise
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.floats import arithmetic_type, choose, rounded
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Ints, Plan, TensorSpec
from gems_dropout.tiling.strides import preserved_strides, product_strides
from gems_dropout.tiling.vectors import Layout, Route, store


@triton.jit
def dropout_noise_kernel(
    output_ptr: tl.tensor, scale: tl.tensor, ARITHMETIC: tl.constexpr, state: State, route: Route, place: Layout
) -> None:
    keep = route.keep(state, route.geometry)
    store(output_ptr, route.tile(route.geometry), place, choose(keep, scale, 0.0, ARITHMETIC))


def per_element(input: TensorSpec) -> tuple[Ints, Ints]:
    return input.shape, preserved_strides(input.shape, input.strides)


@functools.lru_cache(maxsize=1024)
def rounded_scale(p: float, dtype: torch.dtype) -> Scale:
    return Scale(rounded(1 / (1 - p), dtype))


class _StocksNoise(NamedTuple):
    dtype: torch.dtype
    layout: tuple[Ints, Ints]
    scale: float
    missing_scale: float = 1.0

    def from_mask(self, keep: torch.Tensor) -> torch.Tensor:
        return keep.to(self.dtype).mul_(self.scale)

    def gradient_strides(self, grad: TensorSpec) -> Ints:
        return product_strides(grad.shape, grad.strides, *self.layout)

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        return grad * saved


@dataclasses.dataclass(eq=False)
class NoiseOp:
    """One op, as the layout of its noise and the arithmetic that applies it."""

    name: str  # aten's, which ends in an underscore if it works in place
    noise_layout: Callable[[TensorSpec], tuple[Ints, Ints]]
    arithmetic: Callable[[float, torch.dtype], Arithmetic]

    def __post_init__(self) -> None:
        self._is_inplace, self._launch = self.name.endswith("_"), Launcher(self.name, self.plan)

    def noise_bytes(self, input: TensorSpec) -> int:
        return math.prod(self.noise_layout(input)[0]) * input.dtype.itemsize

    def plan(self, draft: Draft, serving: Serving, input: TensorSpec, p: float, train: bool) -> Plan:
        dtype, layout, arithmetic = input.dtype, self.noise_layout(input), self.arithmetic(p, input.dtype)
        noise = _StocksNoise(dtype, layout, arithmetic.scale)
        mask = draw_noise(draft, dtype, *layout, 1 - p, is_needed_again=serving.keeps is Keeps.DRAW)
        saved = draft.empty(dtype, *layout) if serving.keeps is Keeps.STOCKS_TENSOR else None
        if saved:
            wide = constant(TRITON_TYPES[arithmetic_type(dtype)])
            elementwise.launch(draft, dropout_noise_kernel, mask, (saved,), noise.scale, wide)
        output = input if self._is_inplace else draft.empty(dtype, input.shape, noise.gradient_strides(input))
        plan = plan_redrawn(draft, mask, output, input, arithmetic=arithmetic, stocks=noise)
        if saved:
            return plan._replace(derivative=derivative_by_stored(input, output, saved, noise), rebuild=None)
        return plan

    def __call__(self, input: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        """The whole op, with its checks and edges."""
        check_atens_p(p)
        check_input("input", input)
        if p == 0 or not train or input.numel() == 0:
            return input
        if self._is_inplace:
            check_writable(input)
        if p == 1:
            return input.mul_(0) if self._is_inplace else input * 0
        return self._launch(input, float(p), True)
