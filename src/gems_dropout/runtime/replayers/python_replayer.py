"""The Python replayer. `native/` holds its twin in C++."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import may_collide, reserve
from gems_dropout.runtime.plan import (
    ALIGNMENT,
    MAX_PLANS,
    NO_DRAW,
    AtenCall,
    Draw,
    Drawn,
    Tallies,
    TensorSpec,
    as_int64,
)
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
            if each and not set(map(type, each)) <= {int, bool}:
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


def _call_aten(call: AtenCall, slots: list) -> None:
    op = getattr(getattr(torch.ops.aten, call.name), call.overload or "default")
    op(
        **{
            # Through `data`, a late write leaves the output's version and history alone.
            name: slots[each.slot].data.as_strided(each.shape, each.strides) if type(each) is TensorSpec else each
            for name, each in call.arguments.items()
        }
    )


class _Run:
    """One run of a plan."""

    __slots__ = ("_generator", "_values", "draw", "loaded", "slots")

    def __init__(self, loaded: LoadedPlan, slots: list, generator: torch.Generator | None, draw: Draw) -> None:
        self.loaded, self.slots, self._generator, self.draw = loaded, slots, generator, draw

    def begin(self) -> None:
        """Allocate, then draw, so that a call that runs out of memory leaves the generator alone."""
        loaded, plan, slots = self.loaded, self.loaded.plan, self.slots
        slots += target.allocate(plan.buffers, loaded.device)
        addresses: list = [None if type(each) in _NOT_TENSORS else each.data_ptr() for each in slots]
        if 0 in addresses and any(at == 0 and each.numel() for at, each in zip(addresses, slots, strict=True)):
            raise RuntimeError("gems_dropout: a tensor's storage has been freed")
        if plan.advance:
            self.draw = Draw(*reserve(loaded.device, plan.advance, self._generator))
        elif plan.draw_from:
            self.draw = Draw(*[slots[each.slot].item() % 2**64 for each in plan.draw_from])
        elif plan.first_slot:
            slots[0] = plan.first_slot(self._generator)
            addresses[0] = slots[0].data_ptr()
        self._values = [*addresses, *self.draw]
        self.launch(0, len(plan.launches) - plan.late_launches)
        _tally(plan.tallies)

    def launch(self, first: int, stop: int) -> None:
        for at in range(first, stop):
            if type(launch := self.loaded.launches[at]) is AtenCall:
                _call_aten(launch, self.slots)
            else:
                self.loaded.start(at, self._values)


class GemsDropout(torch.autograd.Function):
    # No `setup_context`: it doubles the host time, and transforms never get here.
    @staticmethod
    def forward(ctx: Any, running: _Run, *inputs: object) -> tuple[torch.Tensor, ...]:
        plan, slots = running.loaded.plan, running.slots
        derivative = plan.derivative
        assert derivative
        running.begin()
        ctx.loaded, ctx.draw = running.loaded, running.draw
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
            return None, *run(verdict, arguments, draw=ctx.draw)
        return None, *loaded.backward_by_formula(ctx.draw, arguments)


_apply = torch_private.applier(GemsDropout)


def _other_result(result: object, draw: Draw) -> object:
    if isinstance(result, Drawn):
        return torch.tensor(as_int64(draw[result.slot]), device="cpu")
    return result


def run(
    loaded: LoadedPlan, arguments: Sequence[object], generator: torch.Generator | None = None, draw: Draw = NO_DRAW
) -> list:
    """The plan's results. It takes `draw` as it is unless it moves the generator."""
    slots: list = list(arguments)
    plan, running = loaded.plan, _Run(loaded, slots, generator, draw)
    if plan.derivative:
        _apply(running, *[spec and slots[spec.slot] for spec in plan.derivative.inputs])
    else:
        running.begin()
        if plan.written:
            torch.autograd.graph.increment_version(slots[plan.written.slot])
    if plan.late_launches:
        running.launch(len(plan.launches) - plan.late_launches, len(plan.launches))
    if plan.observer:
        loaded.observe(running.draw, slots)
    return [
        slots[each.slot] if type(each) is TensorSpec else _other_result(each, running.draw) for each in plan.results
    ]
