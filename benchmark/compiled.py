"""`torch.compile` with its own dropout and with `compiled=True`.

Each has a process and empty caches of its own. They compile side by side, and are then timed in turns.
"""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import gems_dropout
from benchmark import timing, workloads
from benchmark.contenders import COMPILED, STOCK
from benchmark.steps import TURN_SECONDS, TURNS, Trainer

EAGER_MASKS = "compiled=True"
COMPILE_TIME_TARGET = 1.15


class Model(NamedTuple):
    make: Callable[[], workloads.Workload]
    targets: tuple[float, ...]  # time, peak and compile time, over torch.compile's


def _model(workload: Callable, *sizes: int, layers: int, targets: tuple[float, float]) -> Model:
    return Model(functools.partial(workload, *sizes, layers=layers), (*targets, COMPILE_TIME_TARGET))


MODELS = {
    "encoder 256x256, 3 layers": _model(workloads.encoder, 256, 256, layers=3, targets=(0.92, 0.89)),
    "vit 128, 3 layers": _model(workloads.vit, 128, layers=3, targets=(0.98, 0.93)),
    "bert 64x512, 3 layers": _model(workloads.bert, 64, 512, layers=3, targets=(0.98, 0.97)),
    "lora 8x1024, 2 layers": _model(workloads.lora, 8, 1024, layers=2, targets=(0.98, 0.95)),
}


@functools.cache
def _trainer(name: str) -> Trainer:
    torch.manual_seed(0)
    return Trainer(MODELS[name].make)


def _gradient(trainer: Trainer, loss: Callable[[], torch.Tensor], seed: int) -> tuple[torch.Tensor, int]:
    torch.manual_seed(seed)
    with torch.autocast("cuda", torch.bfloat16):
        value = loss()
    grads = torch.autograd.grad(value, trainer.optimizer.param_groups[0]["params"], materialize_grads=True)
    return torch.cat([each.flatten() for each in grads]), torch.cuda.default_generators[0].get_offset()


def _compile(name: str, variant: str, caches: str) -> dict:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    trainer = _trainer(name)
    eager, trainer.loss = trainer.loss, torch.compile(trainer.loss)
    (expected, offset), (unrelated, _) = _gradient(trainer, eager, 1), _gradient(trainer, eager, 2)
    started = time.perf_counter()
    if variant == EAGER_MASKS:
        gems_dropout.enable(compiled=True)
    _gradient(trainer, trainer.loss, 0)
    row = {"model": name, "variant": variant, "compile_seconds": time.perf_counter() - started}
    gems_dropout.reset_stats()
    found, found_offset = _gradient(trainer, trainer.loss, 1)
    row["served"] = sum(op.triton_calls for op in gems_dropout.stats().values())
    row["distance"] = ((found - expected).norm() / (unrelated - expected).norm()).item()
    row["has_eagers_offset"] = found_offset == offset
    del found, expected, unrelated
    torch.cuda.empty_cache()
    return row


def _seconds(name: str, steps: int) -> float:
    return _trainer(name).seconds(STOCK, steps)


def _peak_bytes(name: str) -> int:
    _seconds(name, 3)
    torch.cuda.reset_peak_memory_stats()
    _seconds(name, 1)
    return torch.cuda.max_memory_allocated()


def _timed(name: str, workers: dict[str, concurrent.futures.Executor]) -> dict[str, dict]:
    def call(variant: str, function: Callable, *arguments: object) -> float:
        return workers[variant].submit(function, name, *arguments).result()

    peaks = {variant: call(variant, _peak_bytes) for variant in workers}
    steps = max(round(TURN_SECONDS / call(COMPILED, _seconds, 2)), 2)
    times = timing.in_turns({variant: functools.partial(call, variant, _seconds, steps) for variant in workers}, TURNS)
    for worker in workers.values():
        worker.shutdown()  # Before the next model is timed, which an ending process would disturb.
    return {variant: {"peak_bytes": peaks[variant], "step_ms": times[variant] * 1e3} for variant in workers}


def measure(names: list[str]) -> list[dict]:
    with contextlib.ExitStack() as stack:
        workers, compiles = {name: {} for name in names}, []
        for name in names:
            for variant in (COMPILED, EAGER_MASKS):
                caches = stack.enter_context(tempfile.TemporaryDirectory())
                pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                workers[name][variant] = stack.enter_context(pool)
                compiles.append(pool.submit(_compile, name, variant, caches))
        rows = [each.result() for each in compiles]
        timed = {name: _timed(name, workers[name]) for name in names}
    return [row | timed[row["model"]][row["variant"]] for row in rows]
