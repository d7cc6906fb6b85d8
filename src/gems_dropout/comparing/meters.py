"""Reads each step's time, peak memory and size, without making the host wait and without touching the model."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from gems_dropout.runtime import progress
from gems_dropout.runtime.private import torch_private


class Reading(NamedTuple):
    milliseconds: float
    peak_bytes: int  # 0 without a GPU
    size: int  # the elements of the first tensor that a module got, in each forward pass
    has_evaluated: bool
    has_compiled: bool = False
    lead_ms: float | None = None  # the most that the host was seen to be ahead of the GPU, if there is one


class _Moment(NamedTuple):
    """When the host came by a point of the step, and an event for when the GPU does."""

    seconds: float
    event: Any = None

    def ms_until(self, later: "_Moment") -> float:
        return self.event.elapsed_time(later.event) if self.event else (later.seconds - self.seconds) * 1e3


class Step:
    def __init__(self, start: _Moment) -> None:
        self.moments = [start]  # then the end of each backward pass, and its own
        self.peak_bytes = self.size = 0
        self.has_evaluated = self.has_compiled = False

    def reading(self, idle: _Moment) -> Reading:
        """`idle` came later, when the GPU had nothing left to do."""
        start, *later = self.moments
        leads = [(idle.seconds - each.seconds) * 1e3 - each.ms_until(idle) for each in later if each.event]
        milliseconds, lead_ms = start.ms_until(later[-1]), max(leads, default=None)
        return Reading(milliseconds, self.peak_bytes, self.size, self.has_evaluated, self.has_compiled, lead_ms)


class Meter:
    """A hook on all modules would stop fusion. So this one waits for a pass's first tensor, and removes itself."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        """Those that the job trains."""
        self._gpu = next((each.device for each in parameters if each.is_cuda), None)
        self._step, self._waiting = Step(self._now()), list[Any]()
        self._waits = progress.waits_begun  # when the step began
        trained = [each for each in parameters if each.requires_grad and each.is_leaf]
        self._in_backward = [each.register_post_accumulate_grad_hook(self._await_next_pass) for each in trained[-1:]]

    def _now(self) -> _Moment:
        if self._gpu is None:
            return _Moment(time.perf_counter())
        event = torch.cuda.current_stream(self._gpu).record_event(torch.cuda.Event(enable_timing=True))
        return _Moment(time.perf_counter(), event)

    def _note_input(self, module: torch.nn.Module, arguments: tuple) -> None:
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if tensors and not torch.compiler.is_compiling():
            self._stop_waiting()
            self._step.size += tensors[0].numel()
            self._step.has_evaluated |= not torch.is_grad_enabled()

    def _wait(self) -> None:
        self._waiting = self._waiting or [register_module_forward_pre_hook(self._note_input)]

    def _stop_waiting(self) -> None:
        while self._waiting:
            self._waiting.pop().remove()

    def _await_next_pass(self, parameter: torch.Tensor) -> None:
        """Only once backward has ended, since a checkpoint calls modules in it."""
        if torch_private.in_backward():
            torch_private.after_backward(self._end_pass)

    def _end_pass(self) -> None:
        self._step.moments.append(self._now())
        self._wait()

    def begin_step(self) -> None:
        self._step, self._waits = Step(self._step.moments[-1]), progress.waits_begun
        self._wait()
        if self._gpu is not None:
            torch.cuda.reset_peak_memory_stats(self._gpu)

    def end_step(self) -> Step:
        self._step.moments.append(self._now())
        self._step.has_compiled = progress.waits_begun > self._waits
        self._step.peak_bytes = 0 if self._gpu is None else torch.cuda.max_memory_allocated(self._gpu)
        return self._step

    def readings(self, steps: Sequence[Step]) -> list[Reading]:
        """Only this waits for the GPU."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        idle = self._now()
        if idle.event:
            idle.event.synchronize()
        return [each.reading(idle) for each in steps]

    def close(self) -> None:
        self._stop_waiting()
        while self._in_backward:
            self._in_backward.pop().remove()
