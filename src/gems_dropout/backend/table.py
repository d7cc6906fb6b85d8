"""The overridden ops, and what differs between them."""

import dataclasses
import enum
import functools
from collections.abc import Iterable
from typing import Any

import torch

from gems_dropout.ops.alpha_dropout import ALPHA_DROPOUT
from gems_dropout.ops.aten_dropout import plan_dropout
from gems_dropout.ops.dropout_ import INPLACE_DROPOUT
from gems_dropout.ops.feature_alpha_dropout import FEATURE_ALPHA_DROPOUT
from gems_dropout.ops.feature_dropout import FEATURE_DROPOUT
from gems_dropout.ops.masked import plan_masked_scale
from gems_dropout.ops.native_dropout import plan_with_mask
from gems_dropout.ops.noise import NoiseOp
from gems_dropout.ops.redrawn import Keeps
from gems_dropout.rng.stock import Revision
from gems_dropout.runtime.plan import Draft, Plan, TensorSpec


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
    def is_composite(self) -> bool:
        return self.family is Family.REPLAYED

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

    def plan(self, draft: Draft, input: TensorSpec, *rest: Any, revision: Revision, keeps: Keeps) -> Plan:
        """For aten's arguments in a training call that is to be served."""
        if self.family is Family.READS_MASK:
            return plan_masked_scale(draft, input, *rest)
        p = rest[0]
        if self.family is Family.RETURNS_MASK:
            return plan_with_mask(draft, input, p if self.is_legacy else 1 - p, self.mask_type, revision)
        if self.noise:
            return self.noise.plan(draft, input, p, inplace=self.is_inplace, keeps=keeps)
        return plan_dropout(draft, input, p, revision=revision, keeps=keeps)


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
    if names is None:
        return frozenset()
    chosen = {names} if isinstance(names, str) else set(names)
    if unknown := chosen - OPS.keys():
        raise ValueError(f"unknown op in {argument}: {sorted(map(str, unknown))}. The valid names are {', '.join(OPS)}")
    if "dropout" in chosen:
        chosen.add("native_dropout")  # FlagGems calls that op "dropout".
    return frozenset(chosen)
