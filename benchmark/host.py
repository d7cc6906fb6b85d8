"""Costs that the host decides: a small call, the first call's self-check, and the CPU path."""

import contextlib
import functools
import statistics
import time
import timeit

import torch
import torch.nn.functional as F

import gems_dropout
from benchmark import timing
from benchmark.cases import KEY, P
from benchmark.contenders import BACKENDS, STOCK
from gems_dropout import functional
from gems_dropout.backend import selfcheck

ROUNDS = 9


def small_call() -> dict[str, float]:
    """Wall microseconds of one forward call on 4,096 bf16 elements that need a gradient, taken in turns."""
    input = torch.randn(4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    variants = {
        STOCK: (F.dropout, contextlib.nullcontext),
        **{name: (F.dropout, context) for name, context in BACKENDS.items()},
        "functional.dropout": (functional.dropout, contextlib.nullcontext),
        "functional.dropout, key=": (functools.partial(functional.dropout, key=KEY), contextlib.nullcontext),
    }
    samples = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, (function, context) in variants.items():
            with context():
                samples[name].append(timing.wall_time(lambda f=function: functools.partial(f, input, P), 200))
    return {name: statistics.median(times) for name, times in samples.items()}


def self_check_ms() -> float:
    """A first call whose kernels are already compiled."""
    input = torch.randn(4096, dtype=torch.bfloat16, device="cuda")
    with gems_dropout.use_gems(min_elements=0):
        F.dropout(input, P)
        selfcheck.verdicts.clear()
        started = time.perf_counter()
        F.dropout(input, P)
        torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def cpu_ms() -> dict[str, float]:
    """One forward call on 2^22 fp32 elements, on one thread."""
    input, threads = torch.randn(2**22), torch.get_num_threads()
    torch.set_num_threads(1)
    functions = {STOCK: F.dropout, "functional.dropout": functional.dropout}
    times = {name: timeit.repeat(functools.partial(each, input, P), number=1) for name, each in functions.items()}
    torch.set_num_threads(threads)
    return {name: statistics.median(samples) * 1e3 for name, samples in times.items()}


def measure() -> dict:
    return {"small_call_us": small_call(), "self_check_ms": self_check_ms(), "cpu_ms": cpu_ms()}
