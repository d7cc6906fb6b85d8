"""`aten::dropout`, with a backward that regenerates the mask."""

import functools
from typing import NamedTuple

import torch

from gems_dropout.ops.elementwise import write_mask
from gems_dropout.ops.scale import Scale
from gems_dropout.runtime.floats import arithmetic_type, rounded
from gems_dropout.runtime.torch_private import modes_suspended
from gems_dropout.streams.mask import Mask
from gems_dropout.streams.stock import Revision, draw_fused
from gems_dropout.tiling.strides import Ints, preserved_strides, suggested_strides


@functools.lru_cache(maxsize=1024)
def forward_scale(keep_probability: float, dtype: torch.dtype) -> float:
    """Stock's forward rounds the probability before it divides, and its backward does not."""
    return 1 / rounded(keep_probability, arithmetic_type(dtype))


class DropoutCall(NamedTuple):
    """All that one call keeps for its backward."""

    mask: Mask
    p: float
    input_strides: Ints

    @classmethod
    def draw(cls, input: torch.Tensor, p: float, revision: Revision) -> "DropoutCall":
        return cls(draw_fused(input, 1 - p, revision), p, input.stride())

    def bytes_stock_saves(self, input: torch.Tensor) -> int:
        return input.numel()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.forward_into(torch.empty_like(input), input)

    def forward_into(self, output: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
        return Scale(forward_scale(1 - self.p, input.dtype)).apply(self.mask, output, input)

    def backward(self, grad: torch.Tensor) -> torch.Tensor:
        output = grad.new_empty_strided(grad.shape, suggested_strides(grad.shape, grad.stride()))
        return Scale(1 / (1 - self.p)).apply(self.mask, output, grad)

    def backward_as_stock(self, grad: torch.Tensor) -> torch.Tensor:
        """Rebuild the mask that stock saves and apply stock's own derivative, which suits any gradient."""
        shape, device = grad.shape, grad.device
        with modes_suspended():
            strides = preserved_strides(shape, self.input_strides)
            mask = write_mask(self.mask, torch.empty_strided(shape, strides, dtype=torch.bool, device=device))
        if torch.is_grad_enabled():
            return grad * (mask.to(grad.dtype) * (1 / (1 - self.p)))
        return torch.ops.aten.native_dropout_backward(grad, mask, 1 / (1 - self.p))
