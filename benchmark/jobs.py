"""Whole jobs, each in a new process: how long `fuse` makes a short one wait, and whether `compare` times rightly."""

import concurrent.futures
import functools
import importlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import gems_dropout
from benchmark import processes, workloads
from benchmark.contenders import STOCK
from benchmark.steps import FUSE, Trainer

SHORT_JOB_STEPS = 94
MOST_WAITING = {"empty": 8, "warm": 3}  # seconds, by the state of Triton's cache
WAITS_FOR_THE_HOST, MOST_DISAGREEMENT = "bert 32x128", 3  # percent
COMPARED = "compare"
PROCESSES, ROUNDS, ROUND_STEPS = 4, 7, 6


class Row(NamedTuple):
    figure: str
    found: float
    target: float | None


def _import_libraries() -> None:
    importlib.import_module("transformers.modeling_utils")


def _short_job_seconds(variant: str, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    trainer = Trainer(functools.partial(workloads.with_new_lengths, workloads.mpnet, 32, range(24, 256)))
    started = time.perf_counter()
    trainer.seconds(variant, SHORT_JOB_STEPS)
    return time.perf_counter() - started


@functools.cache
def _trainer() -> Trainer:
    return Trainer(workloads.WORKLOADS[WAITS_FOR_THE_HOST])


def _warm_up(variant: str) -> None:
    _trainer().seconds(variant, 2)


def _step_ms(variant: str) -> float:
    return statistics.median([_trainer().seconds(variant, ROUND_STEPS) for _ in range(ROUNDS)]) * 1e3


def _compared_ms() -> dict[str, float]:
    comparison = gems_dropout.compare(_trainer().model, functools.partial(_trainer().step, STOCK))
    return {STOCK: comparison.stock_ms, FUSE: comparison.ours_ms}


def _waits(start: processes.Start) -> Iterator[Row]:
    """The processes start together, and each then runs its job while the others are idle."""
    pools = {name: start() for name in (STOCK, *MOST_WAITING)}
    concurrent.futures.wait([each.submit(_import_libraries) for each in pools.values()])
    with tempfile.TemporaryDirectory() as cache:
        stock = pools[STOCK].submit(_short_job_seconds, STOCK, cache).result()
        yield Row(f"Seconds for {SHORT_JOB_STEPS} steps of MPNet with new lengths, with stock", stock, None)
        for state, most in MOST_WAITING.items():
            ours = pools[state].submit(_short_job_seconds, FUSE, cache).result()
            yield Row(f"Seconds more with fuse and {state} caches", ours - stock, most)


def _agreement(start: processes.Start) -> Iterator[Row]:
    """A process has a speed of its own, so there are several of each kind.

    The host's speed drifts within seconds, so the separate ones are timed on both sides of each comparison.
    """
    kinds = (STOCK, FUSE, COMPARED)
    groups = [{kind: start() for kind in kinds} for _ in range(PROCESSES)]
    concurrent.futures.wait([pool.submit(_warm_up, kind) for group in groups for kind, pool in group.items()])
    alone, compared = {STOCK: [], FUSE: []}, []
    for group in groups:
        before = {variant: group[variant].submit(_step_ms, variant).result() for variant in alone}
        compared.append(group[COMPARED].submit(_compared_ms).result())
        for variant, times in alone.items():
            times.append((before[variant] + group[variant].submit(_step_ms, variant).result()) / 2)
    for variant, times in alone.items():
        name, usual = f"{WAITS_FOR_THE_HOST}, {variant}", statistics.median(times)
        by_compare = statistics.median(each[variant] for each in compared)
        yield Row(f"{name}: ms in separate processes", usual, None)
        yield Row(f"{name}: percent between their extremes", 100 * (max(times) - min(times)) / usual, None)
        yield Row(f"{name}: ms by compare", by_compare, None)
        yield Row(f"{name}: percent off separate processes", 100 * abs(by_compare / usual - 1), MOST_DISAGREEMENT)


def measure() -> Iterator[dict]:
    for part in (_waits, _agreement):
        with processes.group() as start:
            yield from (row._asdict() for row in part(start))
