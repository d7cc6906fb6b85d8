"""A function that is decided once for each signature, and then replayed by whichever replayer is in use."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.plan import NO_DRAW, Draw, Plan
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers import python_replayer
from gems_dropout.runtime.replayers.loaded_plan import Decider, draft_for
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.targets import EmulatedGenerator, Interpreter, target


def _has_served_tensor(arguments: tuple) -> bool:
    return any(isinstance(each, torch.Tensor) and target.serves(each) for each in arguments)


def _is_foreign_float(argument: object) -> bool:
    """A signature holds only Python's own."""
    return type(argument) is not float and isinstance(argument, (float, np.floating))


class _Thread(threading.local):
    is_planning = False


_thread = _Thread()


class _Planned(BaseException):
    """Its argument is the plan."""


def plan_of(call: Callable[[], object]) -> Plan | None:
    """That of the first `PlannedFunction` that `call` gives fake tensors. It stops there, and may raise `Declined`."""
    try:
        _thread.is_planning = True
        call()
    except _Planned as planned:
        return planned.args[0]
    finally:
        _thread.is_planning = False
    return None


class PlannedFunction:
    """Calling it gives the plan's one result, a tuple of several, or `Declined`.

    The first argument says where the random numbers come from: a generator, None for the default one, or a tensor. An
    int is the seed itself and a `Draw` an earlier call's, and the values of those two are no part of the signature.
    """

    def __init__(
        self,
        name: str,
        decide: Callable[..., Plan],
        *,
        counted: Collection[str] = reasons.FAULTS,
        writes: bool = False,
        builds: bool = True,
    ) -> None:
        """With `writes`, `decide` may ask whether the second argument can be changed in place.

        Whatever is called from inside the dispatcher passes `builds=False`, so that no compiler runs there.
        """
        self._name, self._writes, self._builds = f"gems_dropout::{name}", writes, builds
        self._decider = Decider(decide, counted=counted)
        self._native: Callable[..., object] | None = None

    def __call__(self, source: object, *arguments: object) -> Any:
        if loading.module is not None:
            if self._native is None:
                on_target = dataclasses.replace(self._decider, decide=self._decide_on_target)
                self._native = loading.module.PlannedFunction(self._name, on_target).call
            result = self._native(source, *arguments)
        elif self._builds and not loading.is_settled():
            if not _has_served_tensor((source, *arguments)):
                return NOT_PLAIN
            loading.is_native()
            return self(source, *arguments)
        else:
            result = self.in_python(source, *arguments)
        if result is not NOT_PLAIN:
            return result
        if any(map(_is_foreign_float, arguments)):
            return self(source, *[float(each) if _is_foreign_float(each) else each for each in arguments])  # type: ignore[arg-type]
        if _thread.is_planning:
            with torch_private.dispatch_modes_removed():
                raise _Planned(self._decide_on_target(source, *arguments))
        return result

    def _decide_on_target(self, *arguments: object) -> Plan:
        if not _has_served_tensor(arguments):
            raise Declined(reasons.NOT_PLAIN)
        return self._decider.decide(*arguments)

    def in_python(self, source: Any, *rest: Any) -> Any:
        kind, draw = type(source), NO_DRAW
        if kind is int or kind is Draw:
            source, draw = 0, Draw(source % 2**64) if kind is int else source
        arguments, generator = (source, *rest), source if kind is torch.Generator else None
        signature = python_replayer.signature_of(arguments)
        if signature is None:
            return NOT_PLAIN
        if self._writes and type(rest[0]) in torch_private.PLAIN_CLASSES:
            signature.append(torch_private.write_state(rest[0]))
        verdict = python_replayer.verdict_for(self._decider, arguments, signature)
        if isinstance(verdict, Declined):
            return verdict
        if torch_private.is_profiling():
            with torch.profiler.record_function(self._name):
                results = python_replayer.run(verdict, arguments, generator, draw)
        else:
            results = python_replayer.run(verdict, arguments, generator, draw)
        return results[0] if len(results) == 1 else tuple(results)


def from_planner(name: str, planner: Callable[..., Plan]) -> PlannedFunction:
    """`planner(draft, *specs)` as a function of `(source, *arguments)`.

    It builds nothing, since the ops' own kernels call it from inside the dispatcher.
    """

    def decide(*arguments: object) -> Plan:
        if len(devices := {each.device for each in arguments if isinstance(each, torch.Tensor)}) > 1:
            raise RuntimeError(f"a kernel's tensors must be on one device, but got {sorted(map(str, devices))}")
        draft, (_, *described) = draft_for(*arguments)
        return planner(draft, *described)

    return PlannedFunction(name, decide, builds=False)


def forget_plans() -> None:
    """For when something that no signature holds has changed. A pending backward keeps its own plan."""
    python_replayer.plans.clear()
    if loading.module is not None:
        loading.module.forget_plans()


@contextlib.contextmanager
def emulating(generator: EmulatedGenerator) -> Iterator[None]:
    """Within this block the interpreter draws from `generator`, and plans for its chip."""
    assert isinstance(target, Interpreter)
    is_other_chip = generator.chip != target.chip(target.current_device())
    target.emulated.append(generator)
    try:
        if is_other_chip:
            forget_plans()
        yield
    finally:
        target.emulated.pop()
        if is_other_chip:
            forget_plans()
