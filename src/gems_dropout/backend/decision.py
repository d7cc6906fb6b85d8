"""Decides what becomes of a kind of call: a plan, or a reason to hand it to stock."""

import dataclasses
import enum
import functools
from typing import Any

from gems_dropout.backend import reasons, selfcheck
from gems_dropout.backend.eligibility import is_identity, is_small, reason_from_arguments
from gems_dropout.backend.probes import Kind
from gems_dropout.backend.recomputation import will_be_served_alike
from gems_dropout.backend.stats import counters
from gems_dropout.backend.table import Family, Op
from gems_dropout.ops.redrawn import Keeps
from gems_dropout.recompute.scope import current_scope, offering
from gems_dropout.rng.stock import Revision, vector_width
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.native import loading
from gems_dropout.runtime.plan import Declined, Draft, Plan, TensorSpec, spec_of
from gems_dropout.runtime.prepared import draft_for
from gems_dropout.runtime.targets import target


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
        if reason := self._reason_from_circumstances(draft, described[0]):
            return self._declined(reason)
        kind = Kind(op, input.device, input.dtype, vector_width(described[0]) if op.has_widths else 1)
        if not selfcheck.has_verdict(kind, may_probe=not draft.is_captured):
            return self._declined(reasons.GRAPH_CAPTURE if draft.is_captured else reasons.POSTPONED, is_lasting=False)
        revision = selfcheck.verdicts[kind]
        if revision is None:
            return self._declined(reasons.MISMATCH)
        if target.has_stock or op.family is Family.READS_MASK or not in_checkpoint():
            return self._plan(draft, described, revision)
        if will_be_served_alike():
            return self._plan(draft, described, revision)._replace(is_lasting=False)
        return self._declined(reasons.CHECKPOINT, is_lasting=False)

    def _declined(self, reason: str, *, is_lasting: bool = True) -> Declined:
        tallies = ((counters[self.op.name].stock_calls[reason], 1),)
        return Declined(_ROUTES.get(reason, Route.STOCK), tallies, is_lasting)

    def _reason_from_circumstances(self, draft: Draft, input: TensorSpec) -> str | None:
        if not input.numel:
            return reasons.NOTHING_TO_DRAW
        if not torch_private.is_plain_thread():
            return reasons.TRANSFORM
        if draft.is_captured and loading.module is None:
            return reasons.GRAPH_CAPTURE  # Python cannot read the generator's offset during capture.
        if self.op.noise and not self.op.noise.is_drawn_at_once(input):
            return reasons.HUGE_NOISE
        return None

    def _plan(self, draft: Draft, arguments: list, revision: Revision) -> Plan:
        op, input, live = self.op, arguments[0], counters[self.op.name]
        keeps, bytes_not_saved = Keeps.DRAW if current_scope() else Keeps.NOTHING, 0
        if input.needs_grad and op.is_composite:
            if in_checkpoint():
                keeps = Keeps.STOCKS_TENSOR
            else:
                keeps, bytes_not_saved = Keeps.DRAW, op.noise.noise_bytes(input) if op.noise else input.numel
        plan = op.plan(draft, *arguments, revision=revision, keeps=keeps)
        return offering(
            plan._replace(tallies=((live.triton_calls, 1), (live.bytes_not_saved, bytes_not_saved))), op.name
        )


# One object for each setting, so that a block which is entered again finds its plans.
decider_for = functools.lru_cache(maxsize=1024)(Decider)
