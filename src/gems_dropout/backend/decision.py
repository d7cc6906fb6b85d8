"""Decides what becomes of a kind of call: a plan, or a reason to hand it to stock."""

import dataclasses
import enum
import functools
from typing import Any

from gems_dropout.backend import reasons
from gems_dropout.backend.clearance import clearance
from gems_dropout.backend.eligibility import is_identity, is_small, reason_from_arguments
from gems_dropout.backend.stats import counters
from gems_dropout.backend.table import Op
from gems_dropout.ops.redrawn import Keeps
from gems_dropout.recompute.scope import current_scope, offering
from gems_dropout.rng.stock import Revision
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.plan import Declined, Draft, Plan, spec_of
from gems_dropout.runtime.prepared import draft_for


class Route(enum.IntEnum):
    """How a call gets to stock. `native/override.h` has the same numbers."""

    STOCK = 0
    STOCK_THROUGHOUT = 1  # Stock's `dropout` calls `native_dropout`, which need not be decided again.
    REWOUND = 2  # Stock draws first and objects afterwards, so Python takes the draw back.


_ROUTES = {
    reasons.SMALL: Route.STOCK_THROUGHOUT,
    reasons.POSTPONED: Route.STOCK_THROUGHOUT,
    reasons.UNSUPPORTED: Route.REWOUND,
    reasons.UNWRITABLE: Route.REWOUND,
}


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing by identity is quicker.
class Decider:
    op: Op
    min_elements: int

    def __call__(self, *arguments: Any) -> Plan | Declined:
        op, input = self.op, arguments[0]
        if is_identity(op, arguments):
            return Plan(
                (spec_of(0, input),), tallies=self._declined(reasons.NOTHING_TO_DRAW).tallies, fits_any_tensor=True
            )
        if self.min_elements and is_small(op, self.min_elements, arguments):
            return self._declined(reasons.SMALL)
        if reason := reason_from_arguments(op, *arguments):
            return self._declined(reason)
        draft, *described = draft_for(*arguments)
        outcome, is_lasting = clearance(op, draft, input.device, described[0])
        if isinstance(outcome, str):
            return self._declined(outcome, is_lasting=is_lasting)
        return self._plan(draft, described, outcome, is_lasting=is_lasting)

    def _declined(self, reason: str, *, is_lasting: bool = True) -> Declined:
        tallies = ((counters[self.op.name].stock_calls[reason], 1),)
        return Declined(_ROUTES.get(reason, Route.STOCK), tallies, is_lasting)

    def _plan(self, draft: Draft, arguments: list, revision: Revision, *, is_lasting: bool) -> Plan:
        op, input, live = self.op, arguments[0], counters[self.op.name]
        is_offered = current_scope() is not None
        keeps, bytes_not_saved = Keeps.DRAW if is_offered else Keeps.NOTHING, 0
        if input.needs_grad and op.is_composite:
            if in_checkpoint():
                keeps = Keeps.STOCKS_TENSOR
            else:
                keeps, bytes_not_saved = Keeps.DRAW, op.noise.noise_bytes(input) if op.noise else input.numel
        plan = op.plan(draft, *arguments, revision=revision, keeps=keeps)
        tallies = (live.triton_calls, 1), (live.bytes_not_saved, bytes_not_saved)
        plan = plan._replace(tallies=tallies, is_lasting=is_lasting)
        return offering(plan, op.name) if is_offered else plan


# One object for each setting, so that a block which is entered again finds its plans.
decider_for = functools.lru_cache(maxsize=1024)(Decider)
