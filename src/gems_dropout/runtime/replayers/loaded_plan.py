"""From a call to its plan with the kernels loaded on a device, and what either replayer calls back for."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.compiling import driver_parameters
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.generator import reserve
from gems_dropout.runtime.plan import AtenCall, Derivative, Draft, Draw, Launch, Plan, spec_of
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import hidden_from_dynamo
from gems_dropout.runtime.targets import LoadedLaunch, Start, target

Tensors = Sequence[torch.Tensor | None]

MAX_CAUSE_LENGTH = 500

failed_variants: set[tuple] = set()
_warned_of: set[type] = set()


def _empty_draft(device: torch.device, arguments: int) -> Draft:
    return Draft(target.chip(device), device, arguments, is_captured=target.is_capturing(device))


def draft_for(*arguments: object) -> tuple[Draft, list[Any]]:
    """An empty plan for a call on the target, and the call's arguments with a spec in place of each tensor."""
    device, described = None, list(arguments)
    for slot, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            device, described[slot] = device or argument.device, spec_of(slot, argument)
    assert device is not None
    return _empty_draft(device, len(arguments)), described


def launches_of(plan: Plan, device: torch.device) -> Iterator[Launch]:
    """Its own, and then its backward's if each gradient comes laid out as its result is."""
    yield from (each for each in plan.launches if isinstance(each, Launch))
    if derivative := plan.derivative:
        grads = [each if each in plan.results else None for each in derivative.outputs]
        given = [
            each and each._replace(slot=at, needs_grad=False) for at, each in enumerate((*grads, *derivative.saved))
        ]
        with contextlib.suppress(Declined):
            yield from launches_of(derivative.plan(_empty_draft(device, len(given)), *given), device)


def _load(launch: Launch, plan: Plan, device: torch.device) -> LoadedLaunch:
    if not failed_variants or (device, driver_parameters(launch).variant) not in failed_variants:
        try:
            return target.load(launch, device, launches_of(plan, device))
        except Exception as error:
            failed_variants.add((device, driver_parameters(launch).variant))
            if type(error) not in _warned_of:
                _warned_of.add(type(error))
                warnings.warn(
                    f"gems_dropout: {reasons.KERNEL_FAILED}, so stock or plain operations run in its place. "
                    f"{launch.kernel.fn.__name__}: {type(error).__name__}: {str(error)[-MAX_CAUSE_LENGTH:]}",
                    RuntimeWarning,
                    stacklevel=1,
                )
    raise Declined(reasons.KERNEL_FAILED)


@dataclasses.dataclass(frozen=True, eq=False)  # Hashing by identity is quicker.
class Decider:
    """Gives the verdict on a call, which a replayer then keeps for all calls with that signature.

    `decide` is shown the real arguments, but may look only at what a signature holds. It gives a plan or raises
    `Declined`. `stats()` shows the `counted` reasons under the op `counted_as`.
    """

    decide: Callable[..., Plan]
    counted_as: str = "dropout"
    counted: Collection[str] = reasons.FAULTS

    @hidden_from_dynamo
    def __call__(self, *arguments: object) -> "LoadedPlan | Declined":
        try:
            plan = self.decide(*arguments)
            device = next(each for each in arguments if isinstance(each, torch.Tensor)).device
            return LoadedPlan(plan, device, self.counted_as)
        except Declined as raised:  # Its traceback holds the call's tensors, so a new one is kept.
            return self.declined(raised.reason, is_lasting=raised.is_lasting, fits_any_tensor=raised.fits_any_tensor)

    def declined(self, reason: str, **scope: bool) -> Declined:
        return Declined(reason, **scope, counted_as=self.counted_as if reason in self.counted else None)


def _plan_backward(derivative: Derivative, *arguments: torch.Tensor | None) -> Plan:
    if torch.is_grad_enabled() or not torch_private.is_plain_thread() or arguments[0] is None:
        raise Declined("only the formula takes this gradient")
    draft, described = draft_for(*arguments)
    return derivative.plan(draft, *described)


class LoadedPlan:
    def __init__(self, plan: Plan, device: torch.device, counted_as: str = "dropout") -> None:
        self.plan, self.device, self._counted_as = plan, device, counted_as
        self.launches = [each if isinstance(each, AtenCall) else _load(each, plan, device) for each in plan.launches]

    @functools.cached_property
    def _starters(self) -> dict[int, Start]:
        kernels = {at: each for at, each in enumerate(self.launches) if isinstance(each, LoadedLaunch)}
        return {at: target.starter(launch, self.device) for at, launch in kernels.items()}

    @functools.cached_property
    def backward_decider(self) -> Decider:
        assert self.plan.derivative
        return Decider(functools.partial(_plan_backward, self.plan.derivative), self._counted_as)

    @hidden_from_dynamo
    def start(self, at: int, values: Sequence[int]) -> None:
        """Launch one kernel from Python, given each slot's address and then the fields of the draw."""
        self._starters[at](values)

    @hidden_from_dynamo
    def reserve(self, generator: torch.Generator | None) -> tuple[int, int]:
        return reserve(self.device, self.plan.advance, generator)

    @hidden_from_dynamo
    def make_first_slot(self, generator: torch.Generator | None) -> torch.Tensor:
        assert self.plan.first_slot
        return self.plan.first_slot(generator)

    @hidden_from_dynamo
    def applies(self) -> bool:
        return self.plan.condition is None or self.plan.condition()

    @hidden_from_dynamo
    def observe(self, draw: Sequence[int], slots: Sequence[torch.Tensor]) -> None:
        assert self.plan.observer
        self.plan.observer(Draw(*draw), slots)

    @hidden_from_dynamo
    def decide_backward(self, *arguments: torch.Tensor | None) -> "LoadedPlan | Declined":
        return self.backward_decider(*arguments)

    @hidden_from_dynamo
    def backward_by_formula(self, draw: Sequence[int], arguments: Tensors) -> Tensors:
        derivative = self.plan.derivative
        assert derivative
        if all(grad is None for grad in arguments[: len(derivative.outputs)]):
            return [None] * len(derivative.inputs)
        return derivative.formula(Draw(*draw), *arguments)

    def trace_backward(self, tracer: object, draw: torch.Tensor, arguments: Tensors) -> Tensors:
        """For compiled autograd, whose graph calls the formula as it is. The draw is one of the graph's inputs."""
        assert self.plan.derivative

        @torch.compiler.disable
        def backward(draw: torch.Tensor, *arguments: torch.Tensor | None) -> Tensors:
            return self.backward_by_formula([field % 2**64 for field in draw.tolist()], arguments)

        return torch_private.call_in_backward_graph(tracer, backward, (draw, *arguments), self.plan.derivative.inputs)
