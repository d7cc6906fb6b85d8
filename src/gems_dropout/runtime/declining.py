"""The one way to say that no kernel will run a call."""

import collections
import enum

from gems_dropout.runtime import reasons
from gems_dropout.runtime.plan import Counter, Tallies


class Handback(enum.IntEnum):
    """How a declined call of the backend gets to stock. `replayers/native/override.h` has the same numbers."""

    STOCK = 0
    STOCK_THROUGHOUT = 1  # Stock's `dropout` calls `native_dropout`, which need not be decided again.
    REWOUND = 2  # Stock draws first and objects afterwards, so Python takes the draw back.


_HANDBACKS = {
    **dict.fromkeys([reasons.SMALL, reasons.POSTPONED, *reasons.FAULTS], Handback.STOCK_THROUGHOUT),
    **dict.fromkeys([reasons.UNSUPPORTED, reasons.UNWRITABLE], Handback.REWOUND),
}

# By aten's name for the op, and by reason.
declined_calls: dict[str, dict[str, Counter]] = collections.defaultdict(
    lambda: {reason: Counter() for reason in reasons.ALL}
)


class Declined(Exception):
    """Whatever decides a call raises this. The caller gets it in place of a result, and does the work itself.

    Nothing has been drawn or written by then. Unless `is_lasting`, the next such call is decided anew. With
    `fits_any_tensor`, the arguments that are not tensors have decided alone.
    """

    def __init__(
        self, reason: str, *, is_lasting: bool = True, fits_any_tensor: bool = False, counted_as: str | None = None
    ) -> None:
        super().__init__(reason)
        self.reason, self.is_lasting, self.fits_any_tensor = reason, is_lasting, fits_any_tensor
        self.handback = _HANDBACKS.get(reason, Handback.STOCK)
        self.tallies: Tallies = ((declined_calls[counted_as][reason], 1),) if counted_as else ()


NOT_PLAIN = Declined(reasons.NOT_PLAIN)  # for a call that has no signature
