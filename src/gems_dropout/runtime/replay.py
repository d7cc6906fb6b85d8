"""The Python replayer. `native/` holds its twin in C++."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gems_dropout.runtime import torch_private
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.plan import ALIGNMENT, MAX_PLANS, NO_DRAW, Declined, Draw, Tallies
from gems_dropout.runtime.prepared import Decide, Prepared, prepare
from gems_dropout.runtime.targets import target
from gems_dropout.runtime.torch_private import PLAIN_CLASSES, hidden_from_dynamo

_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
_NOT_TENSORS = _SCALARS | {torch.Generator, tuple, list}

plans: collections.OrderedDict[tuple, Prepared | Declined] = collections.OrderedDict()


def signature_of(arguments: Sequence[Any], *, checks_tensors: bool = True) -> list[Hashable] | None:
    """All that a decision may depend on, or None for a call that no plan can describe."""
    signature: list[Any] = []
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


def verdict_for(decide: Decide, arguments: Sequence[Any], signature: list[Hashable]) -> Prepared | Declined:
    key = (decide, *signature)
    verdict = plans.get(key)
    if verdict is None:
        verdict = prepare(decide, *arguments)
        if (verdict.plan if isinstance(verdict, Prepared) else verdict).is_lasting:
            plans[key] = verdict
            if len(plans) > MAX_PLANS:
                plans.popitem(last=False)
    return verdict


def tally(tallies: Tallies) -> None:
    for counter, amount in tallies:
        counter.value += amount


def _execute(prepared: Prepared, slots: list, generator: Any, draw: Draw) -> Draw:
    """Allocate, then draw, so that a call that runs out of memory leaves the generator alone."""
    plan = prepared.plan
    slots += target.allocate(plan.buffers, prepared.device)
    addresses: list = [None if type(each) in _NOT_TENSORS else each.data_ptr() for each in slots]
    if 0 in addresses and any(address == 0 and each.numel() for address, each in zip(addresses, slots, strict=True)):
        raise RuntimeError("gems_dropout: a tensor's storage has been freed")
    if plan.advance:
        draw = Draw(*reserve(prepared.device, plan.advance, generator))
    addresses += draw
    prepared.start(addresses)
    tally(plan.tallies)
    return draw


class GemsDropout(torch.autograd.Function):
    # No `setup_context`: it doubles the host time, and transforms never get here.
    @staticmethod
    def forward(ctx: Any, prepared: Prepared, slots: list, generator: Any, draws: list[Draw], *inputs: Any) -> Any:
        plan, derivative = prepared.plan, prepared.plan.derivative
        assert derivative
        ctx.prepared, ctx.draw = prepared, _execute(prepared, slots, generator, draws.pop())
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
        prepared, arguments = ctx.prepared, (*grads, *ctx.saved_tensors)
        signature = signature_of(arguments)
        verdict = signature and verdict_for(prepared.decide_backward, arguments, signature)
        if isinstance(verdict, Prepared):
            return None, None, None, None, *run(verdict, arguments, draw=ctx.draw)
        return None, None, None, None, *prepared.backward_by_formula(ctx.draw, arguments)


_apply = torch_private.applier(GemsDropout)


def run(prepared: Prepared, arguments: Sequence[Any], generator: Any = None, draw: Draw = NO_DRAW) -> list:
    """The plan's results. It takes `draw` as it is unless it moves the generator."""
    plan, slots = prepared.plan, list(arguments)
    if plan.derivative:
        draws = [draw]
        _apply(prepared, slots, generator, draws, *[spec and slots[spec.slot] for spec in plan.derivative.inputs])
        (draw,) = draws
    else:
        draw = _execute(prepared, slots, generator, draw)
        if plan.written:
            torch.autograd.graph.increment_version(slots[plan.written.slot])
    if plan.observer:
        prepared.observe(draw, slots)
    return [spec and slots[spec.slot] for spec in plan.results]
