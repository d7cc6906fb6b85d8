"""The ops by which a compiled graph draws stock's masks. They are told of the dropped tensor, and never see it.

`draw_bits` does it in one step. In a checkpoint only the result of `draw_state` is saved, and `bits_from` runs twice.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.backend import reasons
from gems_dropout.backend.call_log import Recorder
from gems_dropout.backend.clearance import clearance
from gems_dropout.backend.stats import counters
from gems_dropout.backend.table import OPS
from gems_dropout.backend.threads import as_stock
from gems_dropout.ops.packed_mask import byte_count, write_bits, write_draw
from gems_dropout.rng.stock import draw_fused, draw_noise
from gems_dropout.runtime.plan import ALIGNMENT, Declined, Plan, TensorSpec, spec_of
from gems_dropout.runtime.planned import Planned
from gems_dropout.runtime.prepared import draft_for
from gems_dropout.runtime.torch_private import hidden_from_dynamo
from gems_dropout.tiling.strides import extent

_library = torch.library.Library("gems_dropout", "FRAGMENT")
recorders: tuple[Recorder, ...] = ()


class Dropped(NamedTuple):
    """The arguments of each op. For the ops that stock computes with noise, the tensor is that noise."""

    op: str
    keep_probability: float
    dtype: torch.dtype
    shape: Any  # While a graph is built, its sizes may be nodes.
    strides: Any
    offset: Any  # in elements, from an aligned address
    order: Sequence[int]  # of the dimensions, in the bits
    device: torch.device
    site: int  # keeps the compiler from merging two draws


_SCHEMA = (
    "str op, float keep_probability, ScalarType dtype, SymInt[] shape, SymInt[] strides, SymInt offset, int[] order, "
    "Device device, int site"
)


def _decide(kind: str, generator: None, tensor: torch.Tensor, *fields: Any) -> Plan | Declined:
    """`tensor` is the state for `bits_from`, and otherwise names the device."""
    name, keep_probability, dtype, shape, strides, offset, order = fields
    draft, op, live = draft_for(generator, tensor, *fields)[0], OPS[name], counters[name]
    dropped = TensorSpec(-1, dtype, tuple(shape), tuple(strides), offset * dtype.itemsize % ALIGNMENT)
    outcome, is_lasting = clearance(op, draft, tensor.device, dropped)
    if isinstance(outcome, str):
        return Declined(outcome, is_lasting=is_lasting)
    if op.noise:
        mask = draw_noise(draft, dtype, dropped.shape, dropped.strides, keep_probability, is_needed_again=False)
    else:
        mask = draw_fused(draft, dropped, keep_probability, outcome)
    if kind == "bits_from":
        draft.advance = 0
        return draft.finish(write_bits(draft, mask.again(spec_of(1, tensor)), dropped.shape, tuple(order)))
    result = write_draw(draft, mask) if kind == "draw_state" else write_bits(draft, mask, dropped.shape, tuple(order))
    return draft.finish(result, tallies=((live.triton_calls, 1),), is_lasting=is_lasting)


def _stocks_bits(dropped: Dropped) -> torch.Tensor:
    size = dropped.offset + extent(dropped.shape, dropped.strides)
    memory = torch.empty(size, dtype=dropped.dtype, device=dropped.device)
    like = memory.as_strided(dropped.shape, dropped.strides, dropped.offset)
    if OPS[dropped.op].noise:
        keep = as_stock(like.bernoulli_, dropped.keep_probability)
    else:
        keep = as_stock(torch.native_dropout, like, 1 - dropped.keep_probability, True)[1]
    count = keep.numel()
    flat = F.pad(keep.permute(list(dropped.order)).flatten().to(torch.uint8), (0, 8 * byte_count(count) - count))
    return (flat.view(-1, 8) << torch.arange(8, dtype=torch.uint8, device=flat.device)).sum(1, dtype=torch.uint8)


def _refused(kind: str, dropped: Dropped, reason: str) -> torch.Tensor:
    if reason == reasons.NOTHING_TO_DRAW:
        return _fake(kind, *dropped)
    if kind != "draw_bits":
        raise RuntimeError(f"gems_dropout: a compiled checkpoint cannot draw its mask: {reason}")
    counters[dropped.op].stock_calls[reason].value += 1
    return _stocks_bits(dropped)


def _fake(kind: str, *arguments: Any) -> torch.Tensor:
    dropped = Dropped(*arguments[-len(Dropped._fields) :])
    size, dtype = (2, torch.int64) if kind == "draw_state" else (byte_count(math.prod(dropped.shape)), torch.uint8)
    return torch.empty(size, dtype=dtype, device=dropped.device)


@functools.cache
def _on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def _define(kind: str, *, is_random: bool) -> Any:
    planned = Planned(f"gems_dropout::{kind}", functools.partial(_decide, kind), builds=False)

    @hidden_from_dynamo
    def run(*arguments: Any) -> torch.Tensor:
        *fields, device, _ = arguments
        result = planned(None, _on(device), *fields) if is_random else planned(None, *fields)
        if type(result) is not torch.Tensor:
            return _refused(kind, Dropped(*arguments[-len(Dropped._fields) :]), result or reasons.NOT_PLAIN)
        for recorder in recorders if is_random else ():
            recorder.log(fields[0])
        return result

    schema = f"{kind}({'' if is_random else 'Tensor state, '}{_SCHEMA}) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * is_random))
    _library.impl(kind, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gems_dropout::{kind}", functools.partial(_fake, kind), lib=_library)
    return getattr(torch.ops.gems_dropout, kind).default


DRAW_BITS = _define("draw_bits", is_random=True)
DRAW_STATE = _define("draw_state", is_random=True)
BITS_FROM = _define("bits_from", is_random=False)
