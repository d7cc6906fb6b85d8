"""`torch.compile` with its own dropout and with `compiled=True`, and for a workload of each group, `fuse` beside them.

`SDPA_MODELS` have other variants. Each variant has a process and empty caches of its own. They take their first steps
side by side, and are then timed in turns.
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
from benchmark import steps, workloads
from benchmark.contenders import COMPILED, CUDNN, OURS, STOCK
from benchmark.steps import DROPOUT_OFF, FUSE, STOCK_AGAIN, Trainer

EAGER_MASKS = "compiled=True"
WITH_ATTENTION, WITH_BOTH = "torch.compile, attention=True", "compiled=True, attention=True"
SWITCHES = {
    EAGER_MASKS: {"compiled": True},
    WITH_ATTENTION: {"attention": True},
    WITH_BOTH: {"compiled": True, "attention": True},
}
EAGER_VARIANTS = (STOCK, STOCK_AGAIN, OURS, FUSE, DROPOUT_OFF)
MEASURES = ("step_ms", "peak_bytes", "first_step_seconds")
COMPILE_TIME_TARGET = 1.15
GIB_AT_ONCE = 64  # of the GPU's memory, for the models that compile side by side


class Model(NamedTuple):
    make: Callable[[], workloads.Workload]
    gib: int  # that its processes take together
    targets: tuple[float, ...] = ()  # for the `MEASURES`, over torch.compile's
    variants: tuple[str, ...] = (COMPILED, EAGER_MASKS)


def _shortened(workload: Callable, *sizes: int, layers: int, targets: tuple[float, float]) -> Model:
    return Model(functools.partial(workload, *sizes, layers=layers), 12, (*targets, COMPILE_TIME_TARGET))


BESIDE_FUSE = {"lora 8x1024": 32, "vit 128": 32, "mpnet 64x384": 48, "encoder 128x256": 16}
MODELS = {
    **{
        name: Model(workloads.WORKLOADS[name], gib, variants=(FUSE, COMPILED, EAGER_MASKS))
        for name, gib in BESIDE_FUSE.items()
    },
    "encoder 256x256, 3 layers": _shortened(workloads.encoder, 256, 256, layers=3, targets=(0.92, 0.89)),
    "vit 128, 3 layers": _shortened(workloads.vit, 128, layers=3, targets=(0.98, 0.93)),
    "bert 64x512, 3 layers": _shortened(workloads.bert, 64, 512, layers=3, targets=(0.98, 0.97)),
    "lora 8x1024, 2 layers": _shortened(workloads.lora, 8, 1024, layers=2, targets=(0.98, 0.95)),
}
SDPA_MODELS = {
    "bert 64x512, compiled": Model(
        lambda: workloads.bert(64, 512)._replace(avoids_cudnn=True),
        GIB_AT_ONCE,
        variants=(COMPILED, WITH_ATTENTION, WITH_BOTH, CUDNN, DROPOUT_OFF),
    )
}
_ALL_MODELS = MODELS | SDPA_MODELS


@functools.cache
def _trainer(name: str) -> Trainer:
    torch.manual_seed(0)
    return Trainer(_ALL_MODELS[name].make)


def _first_step(name: str, variant: str, caches: str) -> dict:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    trainer = _trainer(name)
    torch.cuda.synchronize()
    started = time.perf_counter()
    if variant in SWITCHES:
        gems_dropout.enable(**SWITCHES[variant])
    if variant != FUSE:
        trainer.loss = torch.compile(trainer.workload.loss)
    trainer.seconds(variant, 1)
    seconds = time.perf_counter() - started
    torch.cuda.empty_cache()
    return {"first_step_seconds": seconds}


def _gradient(trainer: Trainer, loss: Callable[[], torch.Tensor], seed: int) -> tuple[torch.Tensor, int]:
    torch.manual_seed(seed)
    with torch.autocast("cuda", torch.bfloat16):
        value = loss()
    grads = torch.autograd.grad(value, trainer.optimizer.param_groups[0]["params"], materialize_grads=True)
    return torch.cat([each.flatten() for each in grads]), torch.cuda.default_generators[0].get_offset()


def _likeness_to_eager(name: str) -> dict:
    trainer = _trainer(name)
    (expected, offset), (unrelated, _) = (_gradient(trainer, trainer.workload.loss, seed) for seed in (1, 2))
    gems_dropout.reset_stats()
    found, found_offset = _gradient(trainer, trainer.loss, 1)
    distance = ((found - expected).norm() / (unrelated - expected).norm()).item()
    del found, expected, unrelated
    torch.cuda.empty_cache()
    served = gems_dropout.stats().triton_calls
    return {"served": served, "distance": distance, "has_eagers_offset": found_offset == offset}


def _seconds(name: str, variant: str, count: int) -> float:
    return _trainer(name).seconds(variant, count)


def _one_step(name: str, variant: str) -> dict:
    row = {"peak_bytes": _trainer(name).peak_bytes(variant)}
    return row | (steps.attentions_calls() if variant == WITH_ATTENTION else {})


class Processes:
    """Those of one model. They begin their first steps at once."""

    def __init__(self, name: str, stack: contextlib.ExitStack) -> None:
        self._name, self._workers, self._first_steps = name, {}, {}
        for variant in _ALL_MODELS[name].variants:
            caches = stack.enter_context(tempfile.TemporaryDirectory())
            pool = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            self._first_steps[variant] = pool.submit(_first_step, name, variant, caches)
            self._workers |= dict.fromkeys(EAGER_VARIANTS if variant == FUSE else [variant], pool)

    def wait(self) -> None:
        concurrent.futures.wait(self._first_steps.values())

    def _call(self, variant: str, function: Callable, *arguments: object) -> object:
        return self._workers[variant].submit(function, self._name, *arguments).result()

    def rows(self) -> list[dict]:
        rows = {variant: {"model": self._name, "variant": variant} for variant in self._workers}
        for variant, first_step in self._first_steps.items():
            rows[variant] |= first_step.result()
            if variant != FUSE and self._name in MODELS:
                rows[variant] |= self._call(variant, _likeness_to_eager)
        for variant, row in rows.items():
            row |= self._call(variant, _one_step, variant)
        times = steps.seconds_in_turns({each: functools.partial(self._call, each, _seconds, each) for each in rows})
        for worker in self._workers.values():
            worker.shutdown()  # Before the next model is timed, which an ending process would disturb.
        return [row | {"step_ms": times[variant] * 1e3} for variant, row in rows.items()]


def _in_waves(names: list[str]) -> list[list[str]]:
    waves: list[list[str]] = []
    for name in names:
        if not waves or sum(_ALL_MODELS[each].gib for each in [*waves[-1], name]) > GIB_AT_ONCE:
            waves.append([])
        waves[-1].append(name)
    return waves


def measure(names: list[str]) -> list[dict]:
    rows = []
    for wave in _in_waves(names):
        with contextlib.ExitStack() as stack:
            models = [Processes(name, stack) for name in wave]
            for each in models:
                each.wait()
            rows += [row for each in models for row in each.rows()]
    return rows
