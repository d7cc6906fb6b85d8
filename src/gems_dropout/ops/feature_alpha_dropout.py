"""`aten::feature_alpha_dropout` and its in-place form."""

import torch

from gems_dropout.ops.alpha_dropout import rounded_alpha
from gems_dropout.ops.common.noise import NoiseOp
from gems_dropout.ops.feature_dropout import per_channel

FEATURE_ALPHA_DROPOUT = NoiseOp("feature_alpha_dropout", per_channel, rounded_alpha)
FEATURE_ALPHA_DROPOUT_ = NoiseOp("feature_alpha_dropout_", per_channel, rounded_alpha)


def feature_alpha_dropout(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """Alpha dropout of whole channels of a (samples, channels, ...) tensor."""
    return FEATURE_ALPHA_DROPOUT(input, p, train)


def feature_alpha_dropout_(input: torch.Tensor, p: float, train: bool = True) -> torch.Tensor:
    """`feature_alpha_dropout` in place."""
    return FEATURE_ALPHA_DROPOUT_(input, p, train)
