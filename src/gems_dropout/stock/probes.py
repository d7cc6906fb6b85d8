"""The calls by which the self-check compares a kind of call with stock, and what stock makes of them."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gems_dropout.rng.stock_stream import STOCK_BLOCK_THREADS, STOCK_VECTOR_BYTES, thread_count
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import target
from gems_dropout.stock.table import AtenOp, Family

RECORDED = Path(__file__).with_name("recorded.json")  # what a GPU gave, for a target that has no stock to ask
RECORDED_THREADS = STOCK_BLOCK_THREADS
SEED, OFFSET = 2**63 + 5, 2**34 - 4  # so that high words and carries matter
CHANNEL_SIZE = 2

Prober = Callable[..., Any]  # prober(generator, arguments) makes one call.


class Kind(NamedTuple):
    """Calls that stock draws for in the same way."""

    op: AtenOp
    device: torch.device
    dtype: torch.dtype
    width: int

    @property
    def name(self) -> str:
        return f"{self.op.name} {str(self.dtype).removeprefix('torch.')} by {self.width}"


def kinds_of(op: AtenOp, device: torch.device) -> list[Kind]:
    return [
        Kind(op, device, dtype, width)
        for dtype in sorted(FLOAT_TYPES, key=str)
        for width in ((1, 2, 4, 8) if op.has_widths else (1,))
        if width * dtype.itemsize <= STOCK_VECTOR_BYTES
    ]


def example_arguments(op: AtenOp, input: torch.Tensor, p: float) -> tuple:
    """aten's arguments for one training call of `op`."""
    if op.family is Family.READS_MASK:
        return input, (input > 0).to(op.mask_type), 1 / (1 - p)
    return (input, 1 - p) if op.is_legacy else (input, p, True)


def _input(kind: Kind, count: int, skipped: int = 0) -> torch.Tensor:
    shape = (count, 1, CHANNEL_SIZE) if kind.op.is_per_channel else (count,)
    values = ((torch.arange(4093, device=kind.device) - 2046) / 256).to(kind.dtype)  # every 16-bit mantissa
    end = skipped + torch.Size(shape).numel()
    return values.repeat(end // len(values) + 1)[skipped:end].view(shape)


def _calls(kind: Kind, threads: int) -> Iterator[tuple]:
    # Every thread draws a second block, one draws a third, and the count allows no wider vector.
    # The two ways to round 1 / (1 - p) disagree at both values of p, and at the second it shows in 16 bits.
    yield example_arguments(kind.op, _input(kind, 2 * max(kind.width, 4) * threads + kind.width), 0.15)
    # Here only the address limits the width, which shows a stock whose vectors may be wider than ours.
    skipped = kind.width % (STOCK_VECTOR_BYTES // kind.dtype.itemsize) if kind.op.has_widths else 0
    yield example_arguments(kind.op, _input(kind, 4160, skipped), 0.52)


def fingerprint(kind: Kind, call: Prober, threads: int | None = None) -> str:
    """A digest of the results of the kind's probes, and of how far they move a private generator."""
    threads = threads or (thread_count(2**62, target.own_chip(kind.device)) if target.has_stock else RECORDED_THREADS)
    generator, digest = target.new_generator(kind.device, SEED, OFFSET), hashlib.sha256()
    for arguments in _calls(kind, threads):
        results = call(generator, arguments)
        for result in results if isinstance(results, tuple) else (results,):
            digest.update(result.view(torch.uint8).cpu().numpy())
        digest.update(str(generator.get_offset()).encode())
    return digest.hexdigest()[:16]


def call_stock(op: AtenOp, generator: torch.Generator, arguments: tuple) -> object:
    """Most of the ops take no generator, so it is given to the random op inside. Other threads may use the default."""

    def with_generator(inner: Any, *given: Any, **keywords: object) -> object:
        if inner is torch.ops.aten.native_dropout.default:
            input, p, _ = given
            output, mask = torch.ops.aten._fused_dropout(input, 1 - p, generator)
            return output, mask.view(torch.bool)
        if torch.Tag.nondeterministic_seeded in inner.tags:
            keywords["generator"] = generator
        return inner(*given, **keywords)

    with torch_private.dispatch_mode(with_generator):
        return getattr(torch.ops.aten, op.name).default(*arguments)


@functools.cache
def recorded() -> dict[str, Any]:
    return json.loads(RECORDED.read_text())


def stock_fingerprint(kind: Kind) -> str:
    if target.has_stock:
        return fingerprint(kind, functools.partial(call_stock, kind.op))
    return recorded()["fingerprints"][kind.name]
