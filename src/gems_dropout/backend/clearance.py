"""Whether stock's mask can be drawn for a tensor here and now."""

import torch

from gems_dropout.backend import reasons, selfcheck
from gems_dropout.backend.probes import Kind
from gems_dropout.backend.recomputation import will_be_served_alike
from gems_dropout.backend.table import Family, Op
from gems_dropout.rng.stock import Revision, vector_width
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.native import loading
from gems_dropout.runtime.plan import Draft, TensorSpec
from gems_dropout.runtime.targets import target


def _reason_from_circumstances(op: Op, draft: Draft, input: TensorSpec) -> str | None:
    if not input.numel:
        return reasons.NOTHING_TO_DRAW
    if not torch_private.is_plain_thread():
        return reasons.TRANSFORM
    if draft.is_captured and loading.module is None:
        return reasons.GRAPH_CAPTURE  # Python cannot read the generator's offset during capture.
    if op.noise and not op.noise.is_drawn_at_once(input):
        return reasons.HUGE_NOISE
    return None


def clearance(op: Op, draft: Draft, device: torch.device, input: TensorSpec) -> tuple[Revision | str, bool]:
    """Stock's revision or the reason against drawing, and whether that holds for later calls with this signature."""
    if reason := _reason_from_circumstances(op, draft, input):
        return reason, True
    kind = Kind(op, device, input.dtype, vector_width(input) if op.has_widths else 1)
    if not selfcheck.has_verdict(kind, may_probe=not draft.is_captured):
        return reasons.GRAPH_CAPTURE if draft.is_captured else reasons.POSTPONED, False
    revision = selfcheck.verdicts[kind]
    if revision is None:
        return reasons.MISMATCH, True
    if target.has_stock or op.family is Family.READS_MASK or not in_checkpoint():
        return revision, True
    return revision if will_be_served_alike() else reasons.CHECKPOINT, False
