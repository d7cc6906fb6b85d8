"""The ops by which a compiled graph draws stock's masks. They are told of the dropped tensor, and never see it.

`draw_bits` does it in one step. In a checkpoint only the result of `draw_state` is saved, and `bits_from` runs twice.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.backend.call_log import Recorder
from gems_dropout.backend.compiled.bits import byte_count, write_bits, write_draw
from gems_dropout.backend.stats import counters
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock_stream import draw_fused, draw_noise
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Plan, TensorSpec
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo
from gems_dropout.runtime.replayers.callers import as_stock
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import target
from gems_dropout.stock.clearance import cleared_revision
from gems_dropout.stock.table import OPS
from gems_dropout.tiling.strides import extent

_library = torch.library.Library("gems_dropout", "FRAGMENT")
recorders: tuple[Recorder, ...] = ()


class Dropped(NamedTuple):
    """The arguments of each op. For the ops that stock computes with noise, the tensor is that noise."""

    op: str
    keep_probability: float
    dtype: torch.dtype
    shape: list  # While a graph is built, its sizes may be nodes.
    strides: list
    offset: Any  # in elements, from an aligned address
    order: Sequence[int]  # of the dimensions, in the bits
    device: torch.device
    site: int  # keeps the compiler from merging two draws


_SCHEMA = (
    "str op, float keep_probability, ScalarType dtype, SymInt[] shape, SymInt[] strides, SymInt offset, int[] order, "
    "Device device, int site"
)


def _mask(draft: Draft, dropped: Dropped) -> Mask:
    op, dtype, shape, strides = OPS[dropped.op], dropped.dtype, tuple(dropped.shape), tuple(dropped.strides)
    like = TensorSpec(-1, dtype, shape, strides, dropped.offset * dtype.itemsize % ALIGNMENT)
    revision = cleared_revision(op, draft, like)
    if op.noise:
        return draw_noise(draft, dtype, shape, strides, dropped.keep_probability, is_needed_again=False)
    return draw_fused(draft, like, dropped.keep_probability, revision)


def _counted(plan: Plan, dropped: Dropped) -> Plan:
    return plan._replace(tallies=((counters[dropped.op].triton_calls, 1),))


def _plan_bits(draft: Draft, dropped: Dropped, on_device: TensorSpec) -> Plan:
    bits = write_bits(draft, _mask(draft, dropped), tuple(dropped.shape), tuple(dropped.order))
    return _counted(draft.finish(bits), dropped)


def _plan_state(draft: Draft, dropped: Dropped, on_device: TensorSpec) -> Plan:
    return _counted(draft.finish(write_draw(draft, _mask(draft, dropped))), dropped)


def _plan_bits_from(draft: Draft, dropped: Dropped, state: TensorSpec) -> Plan:
    bits = write_bits(draft, _mask(draft, dropped).again(state), tuple(dropped.shape), tuple(dropped.order))
    return draft.finish(bits)._replace(advance=0)


def _stocks_bits(dropped: Dropped, generator: torch.Generator | None = None) -> torch.Tensor:
    size = dropped.offset + extent(dropped.shape, dropped.strides)
    memory = torch.empty(size, dtype=dropped.dtype, device=dropped.device)
    like = memory.as_strided(dropped.shape, dropped.strides, dropped.offset)
    if OPS[dropped.op].noise or not target.has_stock:
        keep = torch.empty_like(like).bernoulli_(dropped.keep_probability, generator=generator)
    else:
        keep = as_stock(torch.ops.aten._fused_dropout, like, dropped.keep_probability, generator)[1]
    count = keep.numel()
    flat = F.pad(keep.permute(list(dropped.order)).flatten().to(torch.uint8), (0, 8 * byte_count(count) - count))
    return (flat.view(-1, 8) << torch.arange(8, dtype=torch.uint8, device=flat.device)).sum(1, dtype=torch.uint8)


def _stocks_state(dropped: Dropped) -> torch.Tensor:
    _stocks_bits(dropped, trial := torch.Generator(dropped.device))
    draw = reserve(dropped.device, trial.get_offset() if target.has_stock else 0)
    return torch.tensor(draw, dtype=torch.uint64).view(torch.int64).to(dropped.device)


def _stocks_bits_from(dropped: Dropped, state: torch.Tensor) -> torch.Tensor:
    seed, offset = state.view(torch.uint64).tolist()
    generator = torch.Generator(dropped.device).manual_seed(seed)
    return _stocks_bits(dropped, generator.set_offset(offset) if target.has_stock else generator)


def _empty_bits(dropped: Dropped, *state: torch.Tensor) -> torch.Tensor:
    return torch.empty(byte_count(math.prod(dropped.shape)), dtype=torch.uint8, device=dropped.device)


def _empty_state(dropped: Dropped) -> torch.Tensor:
    return torch.empty(2, dtype=torch.int64, device=dropped.device)


@functools.cache
def _on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def _define(name: str, *, plan: Callable[..., Plan], by_stock: Callable, empty: Callable, is_random: bool) -> Callable:
    """An op that is not random takes a state first. `by_stock` and `empty` take that last."""

    def decide(*arguments: object) -> Plan:
        draft, (_, tensor, *fields) = draft_for(*arguments)
        return plan(draft, Dropped(*fields, device=draft.device, site=0), tensor)  # type: ignore[misc]

    planned = PlannedFunction(name, decide, counted=(), builds=False)

    def with_struct(function: Callable, *arguments: Any) -> torch.Tensor:
        return function(Dropped(*arguments)) if is_random else function(Dropped(*arguments[1:]), arguments[0])

    def fall_back(declined: Declined, dropped: Dropped, *state: torch.Tensor) -> torch.Tensor:
        if declined.reason == reasons.NOTHING_TO_DRAW:
            return empty(dropped, *state)
        counters[dropped.op].stock_calls[declined.reason].value += 1
        return by_stock(dropped, *state)

    @hidden_from_dynamo
    def run(*arguments: Any) -> torch.Tensor:
        *fields, device, _ = arguments  # All sites share their plans.
        result = planned(None, _on(device), *fields) if is_random else planned(None, *fields)
        if type(result) is Declined:
            return with_struct(functools.partial(fall_back, result), *arguments)
        for recorder in recorders if is_random else ():
            recorder.log(Dropped(*arguments).op)
        return result

    schema = f"{name}({'' if is_random else 'Tensor state, '}{_SCHEMA}) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * is_random))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gems_dropout::{name}", functools.partial(with_struct, empty), lib=_library)
    return getattr(torch.ops.gems_dropout, name).default


DRAW_BITS = _define("draw_bits", plan=_plan_bits, by_stock=_stocks_bits, empty=_empty_bits, is_random=True)
DRAW_STATE = _define("draw_state", plan=_plan_state, by_stock=_stocks_state, empty=_empty_state, is_random=True)
BITS_FROM = _define("bits_from", plan=_plan_bits_from, by_stock=_stocks_bits_from, empty=_empty_bits, is_random=False)
