"""A function that is decided once for each signature, and then replayed by whichever replayer is in use."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gems_dropout.runtime import replay, torch_private
from gems_dropout.runtime.native import loading
from gems_dropout.runtime.plan import NO_DRAW, Declined, Draw, Plan
from gems_dropout.runtime.prepared import Decide, Prepared, draft_for, prepare
from gems_dropout.runtime.targets import EmulatedGenerator, Interpreter, target


def _has_served_tensor(arguments: tuple) -> bool:
    return any(isinstance(each, torch.Tensor) and target.serves(each) for each in arguments)


class Planned:
    """Calling it gives the plan's one result or a tuple of them, or the answer of a `decide` that declined.

    A call that no plan can describe, or with no tensor on the target, gives None. The first argument says where the
    random numbers come from: a generator, None for the default one, or a tensor. An int is the seed itself and a `Draw`
    an earlier call's, and the values of those two are no part of the signature.
    """

    def __init__(self, name: str, decide: Decide, *, writes: bool = False, builds: bool = True) -> None:
        """With `writes`, `decide` may ask whether the second argument can be changed in place.

        Whatever is called from inside the dispatcher passes `builds=False`, so that no compiler runs there.
        """
        self._name, self._decide, self._writes, self._builds = name, decide, writes, builds
        self._native: Any = None

    def __call__(self, source: Any, *arguments: Any) -> Any:
        if loading.module is not None:
            if self._native is None:
                self._native = loading.module.Planned(
                    self._name, functools.partial(prepare, self._decide_on_target)
                ).call
            return self._native(source, *arguments)
        if self._builds and not loading.is_settled():
            if not _has_served_tensor((source, *arguments)):
                return None
            loading.is_native()
            return self(source, *arguments)
        return self.in_python(source, *arguments)

    def _decide_on_target(self, *arguments: Any) -> Plan | Declined:
        return self._decide(*arguments) if _has_served_tensor(arguments) else Declined()

    def in_python(self, source: Any, *arguments: Any) -> Any:
        kind, draw = type(source), NO_DRAW
        if kind is int or kind is Draw:
            source, draw = 0, Draw(source % 2**64) if kind is int else source
        arguments = (source, *arguments)
        signature = replay.signature_of(arguments)
        if signature is None:
            return None
        if self._writes and type(arguments[1]) in torch_private.PLAIN_CLASSES:
            signature.append(torch_private.write_state(arguments[1]))
        verdict = replay.verdict_for(self._decide, arguments, signature)
        if isinstance(verdict, Declined):
            return verdict.answer
        return self.run_in_python(verdict, arguments, source if kind is torch.Generator else None, draw)

    def run_in_python(self, prepared: Prepared, arguments: tuple, generator: Any = None, draw: Draw = NO_DRAW) -> Any:
        if torch_private.is_profiling():
            with torch.profiler.record_function(self._name):
                results = replay.run(prepared, arguments, generator, draw)
        else:
            results = replay.run(prepared, arguments, generator, draw)
        return results[0] if len(results) == 1 else tuple(results)


def launcher(name: str, planner: Callable[..., Plan]) -> Planned:
    """`planner(draft, *arguments)` as a function of `(generator, *arguments)`, for calls known to be plain.

    It builds nothing, since the ops' own kernels call it from inside the dispatcher.
    """

    def decide(*arguments: Any) -> Plan:
        if len(devices := {each.device for each in arguments if isinstance(each, torch.Tensor)}) > 1:
            raise RuntimeError(f"a kernel's tensors must be on one device, but got {sorted(map(str, devices))}")
        draft, _, *described = draft_for(*arguments)
        return planner(draft, *described)

    return Planned(f"gems_dropout::{name}", decide, builds=False)


@dataclasses.dataclass(frozen=True)
class _Drafted:
    """Equal for equal planners, so that their plans are found again."""

    planner: Callable[..., Plan]

    def __call__(self, *tensors: torch.Tensor) -> Plan:
        return self.planner(*draft_for(*tensors))


def redraw(planner: Callable[..., Plan], draw: Draw, device: torch.device, *held: torch.Tensor) -> torch.Tensor:
    """The result of `planner(draft, an empty tensor, *held)` for an earlier call's draw.

    It is real memory, whatever mode is active.
    """
    with torch_private.modes_suspended():
        tensors = (torch.empty(0, device=device), *held)
        signature = replay.signature_of(tensors, checks_tensors=False)
        assert signature
        prepared = replay.verdict_for(_Drafted(planner), tensors, signature)
        assert isinstance(prepared, Prepared)
        return replay.run(prepared, tensors, draw=draw)[0]


def forget_plans() -> None:
    """For when something that no signature holds has changed. A pending backward keeps its own plan."""
    replay.plans.clear()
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
