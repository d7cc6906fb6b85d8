"""`aten::dropout_`. In place, stock draws by another pattern than `dropout` and rounds the scale."""

import functools

import torch

from gems_dropout.ops.elementwise import Scale
from gems_dropout.ops.noise import NoiseOp, per_element
from gems_dropout.runtime.floats import rounded


@functools.lru_cache(maxsize=1024)
def rounded_scale(p: float, dtype: torch.dtype) -> Scale:
    return Scale(rounded(1 / (1 - p), dtype))


INPLACE_DROPOUT = NoiseOp("dropout_", per_element, rounded_scale)


def dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Drop elements of `input` in place."""
    return INPLACE_DROPOUT.run(input, p, train, inplace=True)
