"""Device time and wall time of one call, in microseconds."""

import collections
import contextlib
import statistics
import time
from collections.abc import Callable

import torch

BATCHES = 5
HOST_TURNS, HOST_CALLS = 21, 200  # for a call of a few microseconds
CYCLES_PER_SECOND = 2e9

# Makes whatever one call uses up, outside the timed region, and returns that call.
Prepare = Callable[[], Callable[[], object]]


def _issue(calls: list[Callable[[], object]]) -> float:
    started = time.perf_counter()
    while calls:
        calls.pop()()
    return started


def wall_time(prepare: Prepare, calls: int, context: Callable = contextlib.nullcontext) -> float:
    """One batch of calls back to back, until the device has finished: the slower of host and device decides."""
    with context():
        prepare()()
        batch = [prepare() for _ in range(calls)]
        torch.cuda.synchronize()
        started = _issue(batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls * 1e6


def in_turns(samplers: dict[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Each one's median. The order rotates, so that drift and neighbours touch all alike."""
    order, samples = collections.deque(samplers), {name: [] for name in samplers}
    for _ in range(turns):
        for name in order:
            samples[name].append(samplers[name]())
        order.rotate()
    return {name: statistics.median(each) for name, each in samples.items()}


def device_time(prepare: Prepare, calls: int) -> float:
    """The device sleeps while the host queues a batch, so the host's time is left out."""
    samples, sleep_seconds = [], 1e-3
    while len(samples) < BATCHES:
        batch = [prepare() for _ in range(calls)]
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(sleep_seconds * CYCLES_PER_SECOND))
        start.record()
        _issue(batch)
        end.record()
        host_was_ahead = not start.query()
        end.synchronize()
        if host_was_ahead:
            samples.append(start.elapsed_time(end) / calls)
        elif (sleep_seconds := sleep_seconds * 2) > 0.5:
            raise RuntimeError("the call waits for the device, so its device time cannot be told apart")
    return statistics.median(samples) * 1e3
