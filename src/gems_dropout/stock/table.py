"""aten's dropout ops, and what differs between them."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from gems_dropout.ops.alpha_dropout import ALPHA_DROPOUT, ALPHA_DROPOUT_
from gems_dropout.ops.common.noise import NoiseOp
from gems_dropout.ops.dropout import DROPOUT_, plan_dropout, plan_legacy_dropout, plan_native_dropout
from gems_dropout.ops.feature_alpha_dropout import FEATURE_ALPHA_DROPOUT, FEATURE_ALPHA_DROPOUT_
from gems_dropout.ops.feature_dropout import FEATURE_DROPOUT, FEATURE_DROPOUT_
from gems_dropout.ops.native_dropout_backward import plan_masked_scale
from gems_dropout.runtime.plan import Plan


class Family(enum.Enum):
    COMPOSITE = enum.auto()  # aten has no derivative for these, so that is ours, and it draws the mask again
    RETURNS_MASK = enum.auto()
    READS_MASK = enum.auto()


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing by identity is quicker.
class AtenOp:
    name: str
    family: Family
    plan: Callable[..., Plan]  # plan(draft, serving, *aten's arguments), for a training call
    noise: NoiseOp | None = None

    @functools.cached_property
    def is_composite(self) -> bool:
        return self.family is Family.COMPOSITE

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


_NOISE_OPS = (
    *(DROPOUT_, FEATURE_DROPOUT, FEATURE_DROPOUT_),
    *(ALPHA_DROPOUT, ALPHA_DROPOUT_, FEATURE_ALPHA_DROPOUT, FEATURE_ALPHA_DROPOUT_),
)
OPS = {
    op.name: op
    for op in (
        AtenOp("dropout", Family.COMPOSITE, plan_dropout),
        *[AtenOp(each.name, Family.COMPOSITE, each.plan, each) for each in _NOISE_OPS],
        AtenOp("native_dropout", Family.RETURNS_MASK, plan_native_dropout),
        AtenOp("native_dropout_backward", Family.READS_MASK, plan_masked_scale),
        AtenOp("_fused_dropout", Family.RETURNS_MASK, plan_legacy_dropout),
        AtenOp("_masked_scale", Family.READS_MASK, plan_masked_scale),
    )
}


class AttentionOp(NamedTuple):
    """They are switched together, and counted as the first."""

    name: str
    is_composite: bool = False


SDPA = "scaled_dot_product_attention"
ATTENTION_OPS = {
    op.name: op
    for op in (
        AttentionOp(SDPA, is_composite=True),
        AttentionOp(f"_{SDPA}_math", is_composite=True),
        *[
            AttentionOp(f"_scaled_dot_product_{backend}_attention{direction}")
            for backend in ("flash", "efficient")
            for direction in ("", "_backward")
        ],
    )
}


def select(argument: str, names: Iterable[str] | None) -> frozenset[str]:
    """The ops that a user's `include`, `exclude` or `unused` names."""
    if names is None:
        return frozenset()
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - OPS.keys():
        raise ValueError(f"unknown op in {argument}: {sorted(map(str, unknown))}. The valid names are {', '.join(OPS)}")
    if "dropout" in chosen:
        chosen.add("native_dropout")  # FlagGems calls that op "dropout".
    return frozenset(chosen)
