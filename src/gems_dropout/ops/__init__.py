"""Launchers with aten's signatures and derivatives. Each op's file also has its planner."""

from gems_dropout.ops.alpha_dropout import alpha_dropout, alpha_dropout_
from gems_dropout.ops.dropout import _fused_dropout, dropout, dropout_
from gems_dropout.ops.feature_alpha_dropout import feature_alpha_dropout, feature_alpha_dropout_
from gems_dropout.ops.feature_dropout import feature_dropout, feature_dropout_
from gems_dropout.ops.native_dropout_backward import _masked_scale, native_dropout_backward

__all__ = [
    "_fused_dropout",
    "_masked_scale",
    "alpha_dropout",
    "alpha_dropout_",
    "dropout",
    "dropout_",
    "feature_alpha_dropout",
    "feature_alpha_dropout_",
    "feature_dropout",
    "feature_dropout_",
    "native_dropout_backward",
]
