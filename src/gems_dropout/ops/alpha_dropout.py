"""`aten::alpha_dropout` and its in-place form."""

import functools
import math

import torch

from gems_dropout.ops.elementwise import Alpha
from gems_dropout.ops.noise import NoiseOp, per_element
from gems_dropout.runtime.floats import arithmetic_type, rounded

SELU_SATURATION = 1.7580993408473766


def alpha_scale(p: float) -> float:
    return 1 / math.sqrt((SELU_SATURATION * SELU_SATURATION * p + 1) * (1 - p))


@functools.lru_cache(maxsize=1024)
def rounded_alpha(p: float, dtype: torch.dtype) -> Alpha:
    """Stock builds the shift in a tensor of `dtype`, so every step of it is rounded."""
    scale = alpha_scale(p)
    floor = rounded(-SELU_SATURATION * scale, dtype)
    lift = rounded(SELU_SATURATION * scale * p, arithmetic_type(dtype))
    return Alpha(rounded(scale, dtype), rounded(lift, dtype), rounded(floor + lift, dtype), dtype)


ALPHA_DROPOUT = NoiseOp("alpha_dropout", per_element, rounded_alpha)


def alpha_dropout(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Set dropped elements to SELU's saturation value, and restore the mean and variance."""
    return ALPHA_DROPOUT.run(input, p, train, inplace=False)


def alpha_dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """`alpha_dropout` in place."""
    return ALPHA_DROPOUT.run(input, p, train, inplace=True)
