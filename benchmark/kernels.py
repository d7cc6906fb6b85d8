"""Checks and then measures each contender on one case."""

import functools
import math
from typing import NamedTuple

import torch

import gems_dropout
from benchmark import timing
from benchmark.cases import CASES, KEY, Case, P, independent_draws, our_mask
from benchmark.contenders import OURS, STOCK, Contender, contenders

TURNS = 9


class Job(NamedTuple):
    case: str
    dtype: str
    count: int
    sweeping: bool


class Trial:
    def __init__(self, job: Job) -> None:
        self.case: Case = CASES[job.case]
        randn = functools.partial(torch.randn, dtype=getattr(torch, job.dtype), device="cuda")
        self.arguments = [each.requires_grad_(self.case.needs_grad) for each in self.case.make(job.count, randn)]
        input = self.arguments[0]
        self.grad = randn(*input.shape[:-1], self.case.outputs) if self.case.outputs else torch.randn_like(input)
        # Enough calls to hide the synchronisation, and few enough for in-place inputs to fit.
        self.calls = min(max(2**30 // job.count, 2), 100)

    def forward(self, function):
        arguments = [self.arguments[0].clone()] if self.case.inplace else self.arguments
        return lambda: function(*arguments)

    def backward(self, output):
        return torch.autograd.grad(output, self.arguments, self.grad, retain_graph=True)

    def results(self, function) -> list[torch.Tensor]:
        torch.manual_seed(0)
        output = self.forward(function)()
        return [output.detach(), *(self.backward(output) if self.case.needs_grad else ())]

    def held_bytes(self, function) -> int:
        """What a call leaves allocated beside its output."""
        call, before = self.forward(function), torch.cuda.memory_allocated()
        output = call()
        return torch.cuda.memory_allocated() - before - (0 if self.case.inplace else output.untyped_storage().nbytes())

    def device_times(self, function) -> dict[str, float]:
        batch, forward = min(self.calls, 10), functools.partial(self.forward, function)
        times = {"forward_us": timing.device_time(forward, batch)}
        if self.case.needs_grad:
            backward = functools.partial(self.backward, forward()())
            times["backward_us"] = timing.device_time(lambda: backward, batch)
        return times

    def wall_time(self, contender: Contender) -> float:
        """Of a forward with its backward."""

        def prepare():
            forward = self.forward(contender.function)
            return lambda: torch.autograd.grad(forward(), self.arguments, self.grad)

        return timing.wall_time(prepare, min(self.calls, 40), contender.context)


def _size(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float32).item()


def _is_right(trial: Trial, name: str, contender: Contender, stock: list[torch.Tensor]) -> bool:
    case, input = trial.case, trial.arguments[0]
    if name == OURS and not case.explicit:
        return all(map(torch.equal, trial.results(contender.function), stock))
    if name == OURS:
        keep = our_mask(case, input)

        def drop(tensor):
            return tensor * keep / (1 - P)

        plain = trial.results(functools.partial(case.stock, drop=drop) if len(trial.arguments) > 1 else drop)
        pairs = zip(trial.results(functools.partial(contender.function, key=KEY)), plain, strict=True)
        return all(_size(ours - theirs) <= 0.01 * _size(theirs) for ours, theirs in pairs)
    # The others draw masks of their own, so only the sizes of their results can agree.
    return all(
        abs(_size(theirs) / _size(expected) - 1)
        < 0.02 + 2 / math.sqrt(min(independent_draws(case, input), theirs.numel()))
        for theirs, expected in zip(trial.results(contender.function), stock, strict=True)
    )


def warm_up(job: Job) -> None:
    """Fill the compilers' disk caches. A failure shows again, and is reported, when the job is measured."""
    torch.cuda.empty_cache()  # The other workers share the GPU.
    trial = Trial(job)
    for name, contender in contenders(trial.case, job.dtype, sweeping=job.sweeping).items():
        try:
            with contender.context():
                trial.results(contender.function)
                if name == OURS and trial.case.explicit:  # The check gives a key, which takes other kernels.
                    trial.results(functools.partial(contender.function, key=KEY))
        except Exception:
            continue


def measure(job: Job) -> list[dict]:
    trial = Trial(job)
    source = trial.arguments[0].detach() if trial.case.outputs else trial.grad
    copy = torch.empty_like(source)
    copy_time = functools.partial(timing.device_time, lambda: lambda: copy.copy_(source), min(trial.calls, 10))
    stock, rows, copies = trial.results(trial.case.stock), [], []
    walls = {}
    for name, contender in contenders(trial.case, job.dtype, sweeping=job.sweeping).items():
        copies.append(copy_time())
        rows.append(row := job._asdict() | {"contender": name})
        gems_dropout.reset_stats()
        try:
            with contender.context():
                if name != STOCK and not _is_right(trial, name, contender, stock):
                    raise RuntimeError("wrong result")
                row |= trial.device_times(contender.function) | {"held_bytes": trial.held_bytes(contender.function)}
        except Exception as error:
            row["error"] = f"{type(error).__name__}: {error}"[:300]
            continue
        row["forward_gb_per_s"] = 2 * source.nbytes / row["forward_us"] / 1e3  # counting one read and one write
        row["served"] = any(op.triton_calls for op in gems_dropout.stats().values())
        walls[name] = functools.partial(trial.wall_time, contender)
    if job.sweeping:
        times = timing.in_turns(walls, TURNS)
        rows = [row | {"wall_us": times[row["contender"]]} if "error" not in row else row for row in rows]
    # The quickest, because one slow copy would flatter every contender.
    return [row | {"copy_us": min(copies)} for row in rows]
