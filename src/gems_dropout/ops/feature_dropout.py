"""`aten::feature_dropout` and its in-place form, which drop whole channels."""

import torch

from gems_dropout.ops.common.noise import NoiseOp, rounded_scale
from gems_dropout.runtime.plan import TensorSpec
from gems_dropout.tiling.strides import Ints


def per_channel(input: TensorSpec) -> tuple[Ints, Ints]:
    if len(input.shape) < 2:
        raise RuntimeError("Feature dropout requires at least 2 dimensions in the input")
    samples, channels, *spatial = input.shape
    ones = (1,) * len(spatial)
    return (samples, channels, *ones), (channels, 1, *ones)


FEATURE_DROPOUT = NoiseOp("feature_dropout", per_channel, rounded_scale)
FEATURE_DROPOUT_ = NoiseOp("feature_dropout_", per_channel, rounded_scale)


def feature_dropout(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Drop channels of a (samples, channels, ...) tensor."""
    return FEATURE_DROPOUT(input, p, train)


def feature_dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """`feature_dropout` in place."""
    return FEATURE_DROPOUT_(input, p, train)
