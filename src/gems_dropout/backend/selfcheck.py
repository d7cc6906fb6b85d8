"""Compares each kind of call with stock before serving it, because stock's stream varies by version and vendor."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gems_dropout import recompute
from gems_dropout.backend.serve import serve
from gems_dropout.backend.table import Family, Op
from gems_dropout.backend.threads import caller
from gems_dropout.runtime.device import INTERPRETED
from gems_dropout.runtime.generator import EmulatedGenerator, borrowed, drawing_capacity, substituted
from gems_dropout.streams.stock import Revision, thread_count, vector_width

PROBE_P = 0.015  # The ways to round 1 / (1 - p) disagree here.
CHANNEL_SIZE = 2


class Kind(NamedTuple):
    """Calls that stock draws for in the same way."""

    op: Op
    device: torch.device
    dtype: torch.dtype
    width: int


verdicts: dict[tuple, Revision | None] = {}  # by kind
_warned: set[torch.device] = set()


@contextlib.contextmanager
def _bypassed() -> Iterator[None]:
    earlier = caller.wants_stock, recompute.active.scope
    caller.wants_stock, recompute.active.scope = True, None
    try:
        yield
    finally:
        caller.wants_stock, recompute.active.scope = earlier


def call_stock(op: Op, *arguments: Any) -> Any:
    return getattr(torch.ops.aten, op.name).default(*arguments)


def example_arguments(op: Op, input: torch.Tensor, p: float) -> tuple:
    """aten's arguments for one training call of `op`."""
    if op.family is Family.READS_MASK:
        return input, (input > 0).to(op.mask_type), 1 / (1 - p)
    return (input, 1 - p) if op.is_legacy else (input, p, True)


def _probe_input(kind: Kind) -> torch.Tensor:
    threads = thread_count(2**62, drawing_capacity(kind.device))
    # Every thread draws a second block, one draws a third, and the count allows no wider vector.
    count = 2 * max(kind.width, 4) * threads + kind.width
    shape = (count, 1, CHANNEL_SIZE) if kind.op.is_per_channel else (count,)
    values = torch.linspace(-3, 5, 251, dtype=kind.dtype, device=kind.device)
    elements = torch.Size(shape).numel()
    return values.repeat(elements // len(values) + 1)[:elements].view(shape)


def _same_bits(ours: Any, stock: Any) -> bool:
    if isinstance(ours, tuple):
        return all(map(_same_bits, ours, stock))
    return ours.dtype == stock.dtype and torch.equal(ours.view(torch.uint8), stock.view(torch.uint8))


def probe(kind: Kind) -> Revision | None:
    """The revision that gives stock's bits and offset for this kind of call. The generator ends as it began."""

    def arguments() -> tuple:
        return example_arguments(kind.op, _probe_input(kind), PROBE_P)

    with _bypassed():
        given = arguments()
        with borrowed(kind.device) as generator:
            seed, start = generator.initial_seed(), generator.get_offset()
            stock, end = call_stock(kind.op, *given), generator.get_offset()
        for revision in Revision:
            # Compiling takes a while, in which other threads may need the real generator.
            with substituted(EmulatedGenerator(seed, start, drawing_capacity(kind.device))) as copy:
                ours, _ = serve(kind.op, revision, *arguments())
            if copy.offset == end and _same_bits(ours, stock):
                return revision
    return None


def revision_for(op: Op, input: torch.Tensor) -> Revision | None:
    """The revision to serve this call with, or None if stock matches none."""
    if INTERPRETED:
        return Revision.BLOCK_PER_VISIT  # There is no GPU whose stock could be asked.
    device = input.device
    kind = (op, device, input.dtype, vector_width(input) if op.has_widths else 1)
    if kind not in verdicts:
        verdicts[kind] = probe(Kind(*kind))
    verdict = verdicts[kind]
    # Once for each device: a handed-back `dropout` reaches `native_dropout`, which mismatches for the same cause.
    if verdict is None and device not in _warned:
        _warned.add(device)
        warnings.warn(
            f"gems_dropout: this PyTorch's {op.name} gives other bits than ours for {input.dtype} on {device}, "
            "so such calls go to stock. `gems-dropout check` lists every op that differs.",
            RuntimeWarning,
            stacklevel=1,
        )
    return verdict
