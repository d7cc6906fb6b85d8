"""The ops by which a compiled graph draws stock's masks. They are told of the dropped tensor, and never see it.

`draw_bits` does it in one step. `draw_state` only reserves the random numbers, and `bits_from` and the fused ops are
pure functions of its result, which backward may run again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from gems_dropout.compiled.bits import byte_count, write_bits, write_draw
from gems_dropout.ops.common.launching import check_circumstances
from gems_dropout.ops.sdpa.calls import PATTERNS
from gems_dropout.rng.mask import Mask
from gems_dropout.rng.stock_stream import draw_fused, draw_noise, drawn_mask
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.plan import ALIGNMENT, Draft, Plan, TensorSpec
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo, skip_dispatcher
from gems_dropout.runtime.replayers.callers import as_stock
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import target
from gems_dropout.stock.clearance import check_recomputation, cleared_revision
from gems_dropout.stock.counters import counters
from gems_dropout.stock.table import OPS, SDPA
from gems_dropout.tiling.strides import extent

ATTENTION_STREAMS = {backend.value: pattern for backend, pattern in PATTERNS.items()}

library = torch.library.Library("gems_dropout", "FRAGMENT")
logs: Sequence[Callable[[str], None]] = ()  # Each is told the op of each draw.


class Dropped(NamedTuple):
    """The arguments of each op. For the ops that stock computes with noise, the tensor is that noise."""

    op: str  # one of aten's, or of the `ATTENTION_STREAMS`
    probability: float  # as stock's kernel takes it: of keeping, or in those streams of dropping
    dtype: torch.dtype
    shape: Sequence  # While a graph is built, its sizes may be nodes.
    strides: Sequence
    offset: Any  # in elements, from an aligned address
    order: Sequence[int]  # of the dimensions, in the bits
    device: torch.device
    site: int  # keeps the compiler from merging two draws
    rate: Any = None  # A tensor on the host that holds the probability, in a graph that serves any.

    @property
    def counted_as(self) -> str:
        return SDPA if self.op in ATTENTION_STREAMS else self.op

    def settled(self) -> "Dropped":
        """With the probability of this run."""
        return self if self.rate is None else self._replace(probability=self.rate.item(), rate=None)


SCHEMA = (
    "str op, float probability, ScalarType dtype, SymInt[] shape, SymInt[] strides, SymInt offset, int[] order, "
    "Device device, int site, Tensor? rate"
)
PLANNED_FIELDS = Dropped._fields.index("device")  # A signature holds those before it, so all sites share their plans.


def mask_for(draft: Draft, dropped: Dropped) -> Mask:
    dtype, shape, strides, probability = (
        dropped.dtype,
        tuple(dropped.shape),
        tuple(dropped.strides),
        dropped.probability,
    )
    if stream := ATTENTION_STREAMS.get(dropped.op):  # It passed the self-check when the graph was compiled.
        check_circumstances(draft)
        check_recomputation(draft)
        return drawn_mask(draft, stream, stream.threshold(probability), stream.advance(shape), is_needed_again=False)
    like = TensorSpec(-1, dtype, shape, strides, dropped.offset * dtype.itemsize % ALIGNMENT)
    revision = cleared_revision(OPS[dropped.op], draft, like)
    if OPS[dropped.op].noise:
        return draw_noise(draft, dtype, shape, strides, probability, is_needed_again=False)
    return draw_fused(draft, like, probability, revision)


def _counted(plan: Plan, dropped: Dropped) -> Plan:
    return plan._replace(tallies=((counters[dropped.counted_as].triton_calls, 1),))


def _plan_bits(draft: Draft, dropped: Dropped, on_device: TensorSpec) -> Plan:
    bits = write_bits(draft, mask_for(draft, dropped), tuple(dropped.shape), tuple(dropped.order))
    return _counted(draft.finish(bits), dropped)


def _plan_state(draft: Draft, dropped: Dropped, on_device: TensorSpec) -> Plan:
    return _counted(draft.finish(write_draw(draft, mask_for(draft, dropped))), dropped)


def _plan_bits_from(draft: Draft, dropped: Dropped, state: TensorSpec) -> Plan:
    bits = write_bits(draft, mask_for(draft, dropped).again(state), tuple(dropped.shape), tuple(dropped.order))
    return draft.finish(bits)._replace(advance=0)


def _stocks_bits(dropped: Dropped, generator: torch.Generator | None = None) -> torch.Tensor:
    size = dropped.offset + extent(dropped.shape, dropped.strides)
    memory = torch.empty(size, dtype=dropped.dtype, device=dropped.device)
    like = memory.as_strided(dropped.shape, dropped.strides, dropped.offset)
    if OPS[dropped.op].noise or not target.has_stock:
        keep = torch.empty_like(like).bernoulli_(dropped.probability, generator=generator)
    else:
        keep = as_stock(torch.ops.aten._fused_dropout, like, dropped.probability, generator)[1]
    count = keep.numel()
    flat = F.pad(keep.permute(list(dropped.order)).flatten().to(torch.uint8), (0, 8 * byte_count(count) - count))
    return (flat.view(-1, 8) << torch.arange(8, dtype=torch.uint8, device=flat.device)).sum(1, dtype=torch.uint8)


def _stocks_advance(dropped: Dropped) -> int:
    if stream := ATTENTION_STREAMS.get(dropped.op):
        return stream.advance(tuple(dropped.shape))
    _stocks_bits(dropped, trial := torch.Generator(dropped.device))
    return trial.get_offset() if target.has_stock else 0


def _stocks_state(dropped: Dropped) -> torch.Tensor:
    draw = reserve(dropped.device, _stocks_advance(dropped))
    return torch.tensor(draw, dtype=torch.uint64).view(torch.int64).to(dropped.device)


def _stocks_bits_from(dropped: Dropped, state: torch.Tensor) -> torch.Tensor:
    seed, offset = state.view(torch.uint64).tolist()
    generator = torch.Generator(dropped.device).manual_seed(seed)
    return _stocks_bits(dropped, generator.set_offset(offset) if target.has_stock else generator)


def _empty_bits(dropped: Dropped) -> torch.Tensor:
    return torch.empty(byte_count(math.prod(dropped.shape)), dtype=torch.uint8, device=dropped.device)


def _empty_state(dropped: Dropped) -> torch.Tensor:
    return torch.empty(2, dtype=torch.int64, device=dropped.device)


@functools.cache
def _on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, device=device)


def define(schema: str, run: Callable, fake: Callable, *, is_random: bool) -> Any:
    """An op that Inductor calls as it is, on tensors with the strides that were traced."""
    tags = (
        torch.Tag.pt2_compliant_tag,
        torch.Tag.needs_exact_strides,
        *[torch.Tag.nondeterministic_seeded] * is_random,
    )
    name = library.define(schema, tags=tags)
    library.impl(name, hidden_from_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gems_dropout::{name}", fake, lib=library)
    skip_dispatcher(op := getattr(torch.ops.gems_dropout, name).default, run)
    return op


def _define(name: str, *, plan: Callable[..., Plan], by_stock: Callable, empty: Callable, is_random: bool) -> Any:
    """An op that is not random takes a state first. `by_stock` takes that last."""
    states = 0 if is_random else 1

    def decide(*arguments: object) -> Plan:
        draft, (_, tensor, *fields) = draft_for(*arguments)
        return plan(draft, Dropped(*fields, device=draft.device, site=0), tensor)  # type: ignore[misc]

    planned = PlannedFunction(name, decide, counted=(), builds=False)

    def run(*arguments: Any) -> torch.Tensor:
        state, dropped = arguments[:states], Dropped(*arguments[states:]).settled()
        result = planned(None, *(state or [_on(dropped.device)]), *dropped[:PLANNED_FIELDS])
        if type(result) is not Declined:
            for log in logs if is_random else ():
                log(dropped.counted_as)
            return result
        if result.reason == reasons.NOTHING_TO_DRAW:
            return empty(dropped)
        counters[dropped.counted_as].stock_calls[result.reason].value += 1
        return by_stock(dropped, *state)

    def fake(*arguments: Any) -> torch.Tensor:
        return empty(Dropped(*arguments[states:]))

    return define(f"{name}({'Tensor state, ' * states}{SCHEMA}) -> Tensor", run, fake, is_random=is_random)


DRAW_BITS = _define("draw_bits", plan=_plan_bits, by_stock=_stocks_bits, empty=_empty_bits, is_random=True)
DRAW_STATE = _define("draw_state", plan=_plan_state, by_stock=_stocks_state, empty=_empty_state, is_random=True)
BITS_FROM = _define("bits_from", plan=_plan_bits_from, by_stock=_stocks_bits_from, empty=_empty_bits, is_random=False)


def keep_from(state: torch.Tensor, dropped: Dropped) -> torch.Tensor:
    """The mask as bools, for a fused op whose kernel cannot run."""
    shape = tuple(dropped.shape)
    if stream := ATTENTION_STREAMS.get(dropped.op):
        return stream.plain_keep(shape, stream.threshold(dropped.probability), *state)
    bits = BITS_FROM(state, *dropped._replace(order=[*range(len(shape))]))
    unpacked = bits[:, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1
    return unpacked.flatten()[: math.prod(shape)].view(shape).bool()
