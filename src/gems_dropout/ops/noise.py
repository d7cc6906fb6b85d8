"""What the ops share that stock computes by filling a noise tensor. Outside a checkpoint, that is never made here."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.ops import elementwise
from gems_dropout.ops.arguments import check_input, check_probability, check_writable
from gems_dropout.ops.elementwise import Alpha, Scale
from gems_dropout.ops.kernels.mask import dropout_noise_kernel
from gems_dropout.ops.redrawn import Keeps, plan_redrawn, saving
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock import MAX_NOISE_BYTES, draw_noise
from gems_dropout.runtime.compiling import TRITON_TYPES, constant
from gems_dropout.runtime.floats import arithmetic_type
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec
from gems_dropout.runtime.planned import launcher
from gems_dropout.tiling.strides import Ints, preserved_strides, product_strides


def per_element(input: TensorSpec) -> tuple[Ints, Ints]:
    return input.shape, preserved_strides(input.shape, input.strides)


class _StocksNoise(NamedTuple):
    dtype: torch.dtype
    shape: Ints
    strides: Ints
    scale: float
    missing_scale: float = 1.0

    def write(self, draft: Draft, mask: Mask) -> TensorSpec:
        noise, arithmetic = draft.empty(self.dtype, self.shape, self.strides), TRITON_TYPES[arithmetic_type(self.dtype)]
        elementwise.launch(draft, dropout_noise_kernel, mask, (noise,), self.scale, constant(arithmetic))
        return noise

    def gradient_strides(self, grad: TensorSpec) -> Ints:
        return product_strides(grad.shape, grad.strides, self.shape, self.strides)

    def derivative(self, grad: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        return grad * saved


class NoiseOp:
    """One op, as the layout of its noise and the arithmetic that applies it."""

    def __init__(
        self,
        name: str,
        noise_layout: Callable[[TensorSpec], tuple[Ints, Ints]],
        arithmetic: Callable[[float, torch.dtype], Scale | Alpha],
    ) -> None:
        self._noise_layout, self._arithmetic = noise_layout, arithmetic
        self._launch = launcher(name, self._plan_without_autograd)

    def noise_bytes(self, input: TensorSpec) -> int:
        return math.prod(self._noise_layout(input)[0]) * input.dtype.itemsize

    def is_drawn_at_once(self, input: TensorSpec) -> bool:
        return input.numel * input.dtype.itemsize <= MAX_NOISE_BYTES or self.noise_bytes(input) <= MAX_NOISE_BYTES

    def plan(self, draft: Draft, input: TensorSpec, p: float, *, inplace: bool, keeps: Keeps) -> Plan:
        dtype, (shape, strides), arithmetic = input.dtype, self._noise_layout(input), self._arithmetic(p, input.dtype)
        noise = _StocksNoise(dtype, shape, strides, arithmetic.scale)
        mask = draw_noise(draft, dtype, shape, strides, 1 - p, is_needed_again=keeps is Keeps.DRAW)
        saved = noise.write(draft, mask) if keeps is Keeps.STOCKS_TENSOR else None
        output = input if inplace else draft.empty(dtype, input.shape, noise.gradient_strides(input))
        plan = plan_redrawn(draft, mask, output, input, arithmetic=arithmetic, stocks=noise)
        return saving(plan, input, saved, noise) if saved else plan

    def _plan_without_autograd(self, draft: Draft, input: TensorSpec, p: float, inplace: bool) -> Plan:
        if not self.is_drawn_at_once(input):
            raise RuntimeError("input needs more than 2 GiB of noise, for which stock's stream is not reproduced")
        return self.plan(draft, input._replace(needs_grad=False), p, inplace=inplace, keeps=Keeps.NOTHING)

    def run(self, input: torch.Tensor, p: float, train: bool, *, inplace: bool) -> torch.Tensor:
        """The whole op with its checks and edges, outside autograd."""
        check_probability(p)
        check_input("input", input)
        if p == 0 or not train or input.numel() == 0:
            return input
        if inplace:
            check_writable(input)
        if p == 1:
            with torch.no_grad():
                return input.mul_(0) if inplace else input * 0
        return self._launch(None, input, float(p), inplace)
