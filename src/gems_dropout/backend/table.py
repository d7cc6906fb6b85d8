"""The overridden ops, and what differs between them."""

import dataclasses
import enum
import functools
from collections.abc import Iterable

import torch

from gems_dropout.ops.alpha_dropout import ALPHA_DROPOUT
from gems_dropout.ops.dropout_ import INPLACE_DROPOUT
from gems_dropout.ops.feature_alpha_dropout import FEATURE_ALPHA_DROPOUT
from gems_dropout.ops.feature_dropout import FEATURE_DROPOUT
from gems_dropout.ops.noise import NoiseOp


class Family(enum.Enum):
    REPLAYED = enum.auto()  # composite in aten, so the derivative is ours, and it regenerates the mask
    RETURNS_MASK = enum.auto()
    READS_MASK = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing by identity is quicker.
class Op:
    name: str
    family: Family
    noise: NoiseOp | None = None

    @functools.cached_property
    def is_inplace(self) -> bool:
        return self.name.endswith("_")

    @functools.cached_property
    def is_per_channel(self) -> bool:
        return self.name.startswith("feature")

    @functools.cached_property
    def is_legacy(self) -> bool:
        """The older pair has uint8 masks, and takes the probability of keeping."""
        return self.name.startswith("_")

    @functools.cached_property
    def mask_type(self) -> torch.dtype:
        return torch.uint8 if self.is_legacy else torch.bool

    @functools.cached_property
    def has_widths(self) -> bool:
        """Whether stock's draw depends on the width of its vectors."""
        return self.noise is None and self.family is not Family.READS_MASK


OPS = {
    op.name: op
    for op in (
        Op("dropout", Family.REPLAYED),
        Op("dropout_", Family.REPLAYED, INPLACE_DROPOUT),
        Op("feature_dropout", Family.REPLAYED, FEATURE_DROPOUT),
        Op("feature_dropout_", Family.REPLAYED, FEATURE_DROPOUT),
        Op("alpha_dropout", Family.REPLAYED, ALPHA_DROPOUT),
        Op("alpha_dropout_", Family.REPLAYED, ALPHA_DROPOUT),
        Op("feature_alpha_dropout", Family.REPLAYED, FEATURE_ALPHA_DROPOUT),
        Op("feature_alpha_dropout_", Family.REPLAYED, FEATURE_ALPHA_DROPOUT),
        Op("native_dropout", Family.RETURNS_MASK),
        Op("native_dropout_backward", Family.READS_MASK),
        Op("_fused_dropout", Family.RETURNS_MASK),
        Op("_masked_scale", Family.READS_MASK),
    )
}


def select(argument: str, names: Iterable[str] | None) -> frozenset[str]:
    """The ops that a user's `include`, `exclude` or `unused` names."""
    chosen = {names} if isinstance(names, str) else set(names or ())
    if unknown := chosen - OPS.keys():
        raise ValueError(f"unknown op in {argument}: {sorted(map(str, unknown))}. The valid names are {', '.join(OPS)}")
    if "dropout" in chosen:
        chosen.add("native_dropout")  # FlagGems calls that op "dropout".
    return frozenset(chosen)
