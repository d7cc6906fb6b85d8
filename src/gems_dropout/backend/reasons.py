"""Why a call went to stock, as `stats()` words it."""

SMALL = "fewer elements than min_elements"
NOTHING_TO_DRAW = "nothing to draw"
UNSUPPORTED = "unsupported arguments"
NOT_PLAIN = "special tensor or dispatch mode"
TRANSFORM = "forward AD, transform or tracer"
GRAPH_CAPTURE = "graph capture"
CHECKPOINT = "non-reentrant checkpoint"
UNWRITABLE = "cannot be written in place"
HUGE_NOISE = "more than 2 GiB of noise"
MISMATCH = "self-check found other bits"
POSTPONED = "self-check postponed for lack of memory"

ALL = (
    SMALL,
    NOTHING_TO_DRAW,
    UNSUPPORTED,
    NOT_PLAIN,
    TRANSFORM,
    GRAPH_CAPTURE,
    CHECKPOINT,
    UNWRITABLE,
    HUGE_NOISE,
    MISMATCH,
    POSTPONED,
)
