"""The Python replayer. `native/` holds its twin in C++."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import may_collide, reserve
from gems_dropout.runtime.plan import ALIGNMENT, MAX_PLANS, NO_DRAW, Draw, Tallies
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES, hidden_from_dynamo
from gems_dropout.runtime.replayers.loaded_plan import Decider, LoadedPlan
from gems_dropout.runtime.targets import target

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
_NOT_TENSORS = _SCALARS | {torch.Generator, tuple, list}

plans: collections.OrderedDict[tuple, LoadedPlan | Declined] = collections.OrderedDict()


def signature_of(arguments: Sequence[Any], *, checks_tensors: bool = True) -> list[Hashable] | None:
    """All that a decision may depend on, or None for a call that no plan can describe."""
    signature: list = []
    device = None
    for each in arguments:
        kind = type(each)
        if kind in _SCALARS:
            signature += kind, each or repr(each)  # As numbers, 0.0 and -0.0 are equal.
        elif kind is torch.Generator:
            signature += each.device, torch_private.in_backward()
        elif kind is tuple or kind is list:
            if each and set(map(type, each)) != {int}:
                return None
            signature.append(tuple(each))
        elif checks_tensors and not (kind in PLAIN_CLASSES and torch_private.is_plain_tensor(each)):
            return None
        else:
            place = each.device
            if device is None and target.serves(each):
                device = place
            signature += place, each.dtype, each.shape, each.stride(), each.data_ptr() % ALIGNMENT, each.requires_grad
    return None if device is None else [*signature, torch_private.thread_state(), target.is_capturing(device)]


def verdict_for(decider: Decider, arguments: Sequence[object], signature: list[Hashable]) -> LoadedPlan | Declined:
    """A call that is declined has been counted."""
    key = (decider, *signature)
    verdict = plans.get(key)
    if verdict is None:
        verdict = decider(*arguments)
        if (verdict.plan if isinstance(verdict, LoadedPlan) else verdict).is_lasting:
            plans[key] = verdict
            if len(plans) > MAX_PLANS:
                plans.popitem(last=False)
    if isinstance(verdict, LoadedPlan):
        if not (verdict.plan.advance and may_collide(verdict.device)):
            return verdict
        verdict = decider.declined(reasons.OTHER_THREADS)
    _tally(verdict.tallies)
    return verdict


def _tally(tallies: Tallies) -> None:
    for counter, amount in tallies:
        counter.value += amount


def _execute(loaded: LoadedPlan, slots: list, generator: torch.Generator | None, draw: Draw) -> Draw:
    """Allocate, then draw, so that a call that runs out of memory leaves the generator alone."""
    plan = loaded.plan
    slots += target.allocate(plan.buffers, loaded.device)
    addresses: list = [None if type(each) in _NOT_TENSORS else each.data_ptr() for each in slots]
    if 0 in addresses and any(address == 0 and each.numel() for address, each in zip(addresses, slots, strict=True)):
        raise RuntimeError("gems_dropout: a tensor's storage has been freed")
    if plan.advance:
        draw = Draw(*reserve(loaded.device, plan.advance, generator))
    elif plan.first_slot:
        slots[0] = plan.first_slot(generator)
        addresses[0] = slots[0].data_ptr()
    addresses += draw
    loaded.start(addresses)
    _tally(plan.tallies)
    return draw


class GemsDropout(torch.autograd.Function):
    # No `setup_context`: it doubles the host time, and transforms never get here.
    @staticmethod
    def forward(
        ctx: Any, loaded: LoadedPlan, slots: list, generator: torch.Generator | None, draws: list[Draw], *inputs: object
    ) -> tuple[torch.Tensor, ...]:
        plan, derivative = loaded.plan, loaded.plan.derivative
        assert derivative
        ctx.loaded, ctx.draw = loaded, _execute(loaded, slots, generator, draws.pop())
        draws.append(ctx.draw)
        ctx.set_materialize_grads(False)
        if derivative.saved:
            ctx.save_for_backward(*[spec and slots[spec.slot] for spec in derivative.saved])
        if plan.written:
            ctx.mark_dirty(slots[plan.written.slot])
        return tuple([slots[spec.slot] for spec in derivative.outputs])

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        loaded, arguments = ctx.loaded, (*grads, *ctx.saved_tensors)
        signature = signature_of(arguments)
        verdict = signature and verdict_for(loaded.backward_decider, arguments, signature)
        if isinstance(verdict, LoadedPlan):
            return None, None, None, None, *run(verdict, arguments, draw=ctx.draw)
        return None, None, None, None, *loaded.backward_by_formula(ctx.draw, arguments)


_apply = torch_private.applier(GemsDropout)


def run(
    loaded: LoadedPlan, arguments: Sequence[object], generator: torch.Generator | None = None, draw: Draw = NO_DRAW
) -> list:
    """The plan's results. It takes `draw` as it is unless it moves the generator."""
    slots: list = list(arguments)
    plan = loaded.plan
    if plan.derivative:
        draws = [draw]
        _apply(loaded, slots, generator, draws, *[spec and slots[spec.slot] for spec in plan.derivative.inputs])
        (draw,) = draws
    else:
        draw = _execute(loaded, slots, generator, draw)
        if plan.written:
            torch.autograd.graph.increment_version(slots[plan.written.slot])
    if plan.observer:
        loaded.observe(draw, slots)
    return [spec and slots[spec.slot] for spec in plan.results]
