"""Plain launchers with aten's signatures and no autograd."""

from gems_dropout.ops.alpha_dropout import alpha_dropout, alpha_dropout_
from gems_dropout.ops.dropout_ import dropout_
from gems_dropout.ops.feature_alpha_dropout import feature_alpha_dropout, feature_alpha_dropout_
from gems_dropout.ops.feature_dropout import feature_dropout, feature_dropout_
from gems_dropout.ops.legacy_dropout import _fused_dropout
from gems_dropout.ops.legacy_masked_scale import _masked_scale
from gems_dropout.ops.native_dropout import dropout
from gems_dropout.ops.native_dropout_backward import native_dropout_backward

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
