"""Whether stock's mask can be drawn for a tensor here and now."""

from gems_dropout.ops.common.launching import check_circumstances
from gems_dropout.rng.stock_stream import Revision, vector_width
from gems_dropout.runtime import reasons
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, TensorSpec
from gems_dropout.runtime.targets import target
from gems_dropout.stock import rivals, selfcheck
from gems_dropout.stock.probes import Kind
from gems_dropout.stock.recomputation import will_be_served_alike
from gems_dropout.stock.table import AtenOp, Family


def check_recomputation(draft: Draft) -> None:
    """Under the interpreter stock's masks are others, so a checkpoint must be served in both passes or in none."""
    if not target.has_stock and in_checkpoint():
        draft.is_lasting = False
        if not will_be_served_alike():
            raise Declined(reasons.CHECKPOINT, is_lasting=False)


def cleared_revision(op: AtenOp, draft: Draft, input: TensorSpec) -> Revision:
    """That of the running PyTorch, unless the call is declined."""
    if not input.numel:
        raise Declined(reasons.NOTHING_TO_DRAW)
    if op.name in rivals.ceded:
        raise Declined(reasons.CEDED)
    check_circumstances(draft)
    kind = Kind(op, draft.device, input.dtype, vector_width(input) if op.has_widths else 1)
    revision = selfcheck.revision_of(kind, may_probe=not draft.is_captured)
    if op.family is not Family.READS_MASK:
        check_recomputation(draft)
    return revision
