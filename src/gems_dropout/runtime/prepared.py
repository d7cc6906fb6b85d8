"""A plan with its kernels loaded on a device, and what either replayer calls back for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gems_dropout.runtime import torch_private
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.plan import Declined, Draft, Draw, Plan, spec_of
from gems_dropout.runtime.targets import Start, target
from gems_dropout.runtime.torch_private import hidden_from_dynamo

# Is shown a call's real arguments, but may look only at what a signature holds: see `replay.signature_of`.
Decide = Callable[..., Plan | Declined]


def draft_for(*arguments: Any) -> tuple[Any, ...]:
    """An empty plan for a call on the target, then the call's arguments with a spec in place of each tensor."""
    device, described = None, list(arguments)
    for slot, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            device, described[slot] = device or argument.device, spec_of(slot, argument)
    assert device is not None
    return Draft(target.chip(device), len(arguments), is_captured=target.is_capturing(device)), *described


class Prepared:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.device = device
        self.steps = [target.prepare(launch, device) for launch in plan.launches]

    @functools.cached_property
    def _starters(self) -> list[Start]:
        return [target.starter(step, self.device) for step in self.steps]

    @hidden_from_dynamo
    def start(self, values: Sequence[int]) -> None:
        """Launch from Python, given each slot's address and then the fields of the draw."""
        for start in self._starters:
            start(values)

    @hidden_from_dynamo
    def reserve(self, generator: torch.Generator | None) -> tuple[int, int]:
        return reserve(self.device, self.plan.advance, generator)

    @hidden_from_dynamo
    def observe(self, draw: Sequence[int], slots: Sequence[Any]) -> None:
        assert self.plan.observer
        self.plan.observer(Draw(*draw), slots)

    @hidden_from_dynamo
    def prepare_backward(self, *arguments: torch.Tensor | None) -> "Prepared | Declined":
        return prepare(self.decide_backward, *arguments)

    def decide_backward(self, *arguments: torch.Tensor | None) -> Plan | Declined:
        assert self.plan.derivative
        grads = arguments[: len(self.plan.derivative.outputs)]
        if torch.is_grad_enabled() or not torch_private.is_plain_thread() or all(grad is None for grad in grads):
            return Declined()
        return self.plan.derivative.plan(*draft_for(*arguments))

    @hidden_from_dynamo
    def backward_by_formula(self, draw: Sequence[int], arguments: Sequence[torch.Tensor | None]) -> Sequence:
        derivative = self.plan.derivative
        assert derivative
        if all(grad is None for grad in arguments[: len(derivative.outputs)]):
            return [None] * len(derivative.inputs)
        return derivative.formula(Draw(*draw), *arguments)

    def trace_backward(self, tracer: Any, draw: torch.Tensor, arguments: Sequence[torch.Tensor | None]) -> Sequence:
        """For compiled autograd, whose graph calls the formula as it is. The draw is one of the graph's inputs."""
        assert self.plan.derivative

        @torch.compiler.disable
        def backward(draw: torch.Tensor, *arguments: torch.Tensor | None) -> Sequence:
            return self.backward_by_formula([field % 2**64 for field in draw.tolist()], arguments)

        return torch_private.call_in_backward_graph(tracer, backward, (draw, *arguments), self.plan.derivative.inputs)


@hidden_from_dynamo
def prepare(decide: Decide, *arguments: Any) -> Prepared | Declined:
    verdict = decide(*arguments)
    if isinstance(verdict, Declined):
        return verdict
    return Prepared(verdict, next(each for each in arguments if isinstance(each, torch.Tensor)).device)
