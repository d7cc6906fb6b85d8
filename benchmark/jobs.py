"""Whole jobs, each in a new process: how long `fuse` makes a short one wait, and whether `compare` times rightly."""

import concurrent.futures
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import gems_dropout
from benchmark import workloads
from benchmark.contenders import STOCK
from benchmark.steps import FUSE, Trainer

SHORT_JOB_STEPS = 94
MOST_WAITING = {"empty": 8, "warm": 3}  # seconds, by the state of Triton's cache
WAITS_FOR_THE_HOST, MOST_DISAGREEMENT = "bert 32x128", 3  # percent
ROUNDS, ROUND_STEPS = 11, 8


def _alone(function: Callable, *arguments: object) -> object:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _short_job_seconds(variant: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    trainer = Trainer(functools.partial(workloads.with_new_lengths, workloads.mpnet, 32, range(24, 256)))
    started = time.perf_counter()
    trainer.seconds(variant, SHORT_JOB_STEPS)
    return time.perf_counter() - started


def _step_ms(variant: str) -> float:
    trainer = Trainer(workloads.WORKLOADS[WAITS_FOR_THE_HOST])
    return statistics.median([trainer.seconds(variant, ROUND_STEPS) for _ in range(ROUNDS)]) * 1e3


def _compared_ms() -> dict[str, float]:
    trainer = Trainer(workloads.WORKLOADS[WAITS_FOR_THE_HOST])
    comparison = gems_dropout.compare(trainer.model, functools.partial(trainer.step, STOCK))
    return {STOCK: comparison.stock_ms, FUSE: comparison.ours_ms}


def measure() -> list[dict]:
    with tempfile.TemporaryDirectory() as cache:
        stock = _alone(_short_job_seconds, STOCK, cache)
        waits = {state: _alone(_short_job_seconds, FUSE, cache) - stock for state in MOST_WAITING}
    job = f"Seconds more than stock for {SHORT_JOB_STEPS} steps of MPNet with new lengths"
    rows = [(f"{job}, {state} caches", waits[state], most) for state, most in MOST_WAITING.items()]
    for variant, ms in _alone(_compared_ms).items():
        figure = f"Percent by which compare differs from a separate process: {WAITS_FOR_THE_HOST}, {variant}"
        rows.append((figure, 100 * abs(ms / _alone(_step_ms, variant) - 1), MOST_DISAGREEMENT))
    return [dict(zip(("figure", "found", "target"), row, strict=True)) for row in rows]
