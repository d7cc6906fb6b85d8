"""What the ops share that stock computes by filling a noise tensor. Here that tensor is never made."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.ops.alpha import Alpha
from gems_dropout.ops.arguments import check_input, check_probability, check_writable
from gems_dropout.ops.elementwise import write_mask
from gems_dropout.ops.scale import Scale
from gems_dropout.runtime.torch_private import modes_suspended
from gems_dropout.streams.mask import Mask
from gems_dropout.streams.stock import MAX_NOISE_BYTES, draw_noise
from gems_dropout.tiling.strides import Ints, preserved_strides, product_strides


def per_element(input: torch.Tensor) -> tuple[Ints, Ints]:
    return input.shape, preserved_strides(input.shape, input.stride())


class NoiseCall(NamedTuple):
    """All that one call keeps for its backward. `shape` and `strides` are those of stock's noise."""

    mask: Mask
    arithmetic: Scale | Alpha
    shape: Ints
    strides: Ints

    def bytes_stock_saves(self, input: torch.Tensor) -> int:
        return math.prod(self.shape) * input.element_size()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.forward_into(self._empty_product(input), input)

    def forward_into(self, output: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        return self.arithmetic.apply(self.mask, output, input)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        return Scale(self.arithmetic.scale).apply(self.mask, self._empty_product(grad), grad)

    def backward_as_stock(self, grad: torch.Tensor) -> torch.Tensor:
        """Rebuild the noise that stock saves and multiply by it, which suits any gradient."""
        dtype, device = grad.dtype, grad.device
        with modes_suspended():
            keep = write_mask(self.mask, torch.empty_strided(self.shape, self.strides, dtype=torch.bool, device=device))
            noise = torch.zeros_like(keep, dtype=dtype).masked_fill_(keep, self.arithmetic.scale)
        return grad * noise

    def _empty_product(self, tensor: torch.Tensor) -> torch.Tensor:
        shape = tensor.shape
        return tensor.new_empty_strided(shape, product_strides(shape, tensor.stride(), self.shape, self.strides))


class NoiseOp(NamedTuple):
    """One op, as the layout of its noise and the arithmetic that applies it."""

    noise_layout: Callable[[torch.Tensor], tuple[Ints, Ints]]
    arithmetic: Callable[[float, torch.dtype], Scale | Alpha]

    def is_drawn_at_once(self, input: torch.Tensor) -> bool:
        size = input.element_size()
        return (
            input.numel() * size <= MAX_NOISE_BYTES or math.prod(self.noise_layout(input)[0]) * size <= MAX_NOISE_BYTES
        )

    def draw(self, input: torch.Tensor, p: float) -> NoiseCall:
        shape, strides = self.noise_layout(input)
        return NoiseCall(draw_noise(input, shape, strides, 1 - p), self.arithmetic(p, input.dtype), shape, strides)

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
        if not self.is_drawn_at_once(input):
            raise RuntimeError("input needs more than 2 GiB of noise, for which stock's stream is not reproduced")
        call = self.draw(input, p)
        if not inplace:
            return call.forward(input)
        torch.autograd.graph.increment_version(input)
        return call.forward_into(input, input)
