"""Decides what becomes of a kind of call: it gets a plan, or is declined and goes to stock."""

import functools
from typing import Any

from gems_dropout.backend.eligibility import check_arguments, is_identity, is_small
from gems_dropout.ops.common.redrawing import Keeps, Serving
from gems_dropout.recompute.scope import offering
from gems_dropout.runtime import reasons
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Plan, spec_of
from gems_dropout.runtime.replayers.loaded_plan import Decider, draft_for
from gems_dropout.stock.clearance import cleared_revision
from gems_dropout.stock.counters import counters
from gems_dropout.stock.table import AtenOp


def _decide(op: AtenOp, min_elements: int, *arguments: Any) -> Plan:
    live = counters[op.name]
    if is_identity(op, arguments):
        tallies = ((live.stock_calls[reasons.NOTHING_TO_DRAW], 1),)
        return Plan((spec_of(0, arguments[0]),), tallies=tallies, fits_any_tensor=True)
    if min_elements and is_small(op, min_elements, arguments):
        raise Declined(reasons.SMALL)
    check_arguments(op, *arguments)
    draft, (input, *rest) = draft_for(*arguments)
    revision, keeps, bytes_not_saved = cleared_revision(op, draft, input), Keeps.NOTHING, 0
    if op.is_composite and input.needs_grad and in_checkpoint():
        keeps = Keeps.STOCKS_TENSOR
    elif op.is_composite and input.needs_grad:
        keeps, bytes_not_saved = Keeps.DRAW, op.noise.noise_bytes(input) if op.noise else input.numel
    plan = op.plan(draft, Serving(revision, keeps), input, *rest)
    return offering(plan._replace(tallies=((live.triton_calls, 1), (live.bytes_not_saved, bytes_not_saved))), op.name)


@functools.lru_cache(maxsize=1024)
def decider_for(op: AtenOp, min_elements: int) -> Decider:
    """One object for each setting, so that a block that is entered again finds its plans."""
    return Decider(functools.partial(_decide, op, min_elements), counted_as=op.name, counted=reasons.ALL)
