"""Each way to train with Inductor, with and without us, beside eager stock. cuDNN's SDPA is off unless it is named.

Each compiled variant has a process and empty caches of its own. Those of several models compile side by side, and are
then timed in turns.
"""

import concurrent.futures
import contextlib
import functools
import os
import tempfile
import threading
import time
from collections.abc import Iterator

import torch
import torch._dynamo
import torch._functorch.config
from torch import nn

import gems_dropout
from benchmark import processes, steps
from benchmark.contenders import COMPILED, CUDNN, STOCK
from benchmark.steps import FUSE, INDUCTOR, STOCK_AGAIN, Trainer
from benchmark.workloads import WORKLOADS

FUSED_AND_COMPILED, BY_BLOCKS = "fuse, torch.compile", "torch.compile by blocks"
OURS, PEERS = (INDUCTOR, FUSED_AND_COMPILED), (COMPILED, BY_BLOCKS)
EAGER = (STOCK, STOCK_AGAIN, CUDNN, FUSE)  # These share a process.

# What fits in 80 GB: the models of one wave stay on the GPU, and of each of its lanes one takes a step at a time.
WAVES = (
    (("bert 64x512", "mpnet 64x384"), ("t5 96x512, row-major bias", "encoder 128x256")),
    (("lora 8x1024", "deit3-large 128, 0.4 throughout, skipping"),),
)
MODELS = [name for wave in WAVES for lane in wave for name in lane]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that repeat."""
    children = [*model.children()]
    if isinstance(model, nn.ModuleList | nn.Sequential) and len(children) > 1 and len({*map(type, children)}) == 1:
        return children
    return [block for child in children for block in blocks_of(child)]


@functools.cache
def _trainer(name: str) -> Trainer:
    torch.manual_seed(0)
    trainer = Trainer(lambda: WORKLOADS[name]()._replace(avoids_cudnn=True))
    trainer.optimizer.param_groups[0]["lr"] = 0.0  # The weights stay the same in all processes.
    return trainer


class _Turn(contextlib.AbstractContextManager):
    """A process's use of its lane's memory."""

    def __init__(self, lane: threading.Lock) -> None:
        self._lane, self.waited = lane, None

    def take(self, *_: object) -> None:
        if self.waited is None:
            started = time.perf_counter()
            self._lane.acquire()
            self.waited = time.perf_counter() - started

    def __exit__(self, *_: object) -> None:
        torch.cuda.empty_cache()
        if self.waited is not None:
            self._lane.release()


def _set_up(trainer: Trainer, variant: str) -> None:
    if variant in OURS:
        gems_dropout.fuse(trainer.model, inductor=variant == INDUCTOR, **trainer.workload.fuse_settings)
    if variant in (COMPILED, FUSED_AND_COMPILED):
        trainer.loss = torch.compile(trainer.workload.loss)
    for block in blocks_of(trainer.model) if variant == BY_BLOCKS else ():
        block.forward = torch.compile(block.forward)  # `block.compile()` passes over torch.nn's own layers.


def _first_steps(name: str, variants: tuple[str, ...], caches: str, lane: threading.Lock) -> dict[str, dict]:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    torch._functorch.config.donated_buffer = True  # as users have it
    # torch.compile then holds no activations while it compiles, and needs its turn only afterwards.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    trainer, (first, *_) = _trainer(name), variants
    _set_up(trainer, first)
    with _Turn(lane) as turn:
        if first in (*PEERS, FUSED_AND_COMPILED):
            torch._dynamo.on_compile_end(turn.take)
            rows = {first: trainer.first_steps(first)}
            rows[first]["first_step_seconds"] -= turn.waited
        else:
            turn.take()
            rows = {variant: trainer.first_steps(variant) for variant in variants}
        for variant, row in rows.items():
            row["outcome"] = trainer.seeded_outcome(variant)
            if variant in (STOCK, CUDNN):
                row["sdpa"] = trainer.sdpa_backends(variant)
            if variant in OURS:
                row["reasons"] = sorted({site.reason for site in gems_dropout.fusion_report(trainer.model)} - {None})
    return rows


def _seconds(name: str, variant: str, count: int) -> float:
    """The others' turns need the memory, so a first step takes it back."""
    trainer = _trainer(name)
    trainer.seconds(variant, 1)
    seconds = trainer.seconds(variant, count)
    torch.cuda.empty_cache()
    return seconds


class _Processes:
    """Those of one model. They begin their first steps at once."""

    def __init__(self, name: str, lane: threading.Lock, start: processes.Start, folder: str) -> None:
        self._name, self._workers, self.first_steps = name, {}, []
        for variants in (EAGER, *[(each,) for each in (*OURS, *PEERS)]):
            caches, pool = tempfile.mkdtemp(dir=folder), start()
            self.first_steps.append(pool.submit(_first_steps, name, variants, caches, lane))
            self._workers |= dict.fromkeys(variants, pool)

    def _seconds(self, variant: str, count: int) -> float:
        return self._workers[variant].submit(_seconds, self._name, variant, count).result()

    def rows(self) -> list[dict]:
        rows = {variant: row for each in self.first_steps for variant, row in each.result().items()}
        if rows[CUDNN]["sdpa"] == rows[STOCK]["sdpa"]:
            del rows[CUDNN]
        outcomes = {variant: row.pop("outcome") for variant, row in rows.items()}
        for variant in (FUSE, *OURS):
            rows[variant]["equals_stock"] = steps.agree_within_rounding(outcomes[variant], outcomes[STOCK])
        return steps.timed_rows(self._name, rows, self._seconds)


def measure(names: list[str]) -> Iterator[dict]:
    for wave in WAVES:
        with (
            tempfile.TemporaryDirectory() as folder,
            processes.CONTEXT.Manager() as manager,
            processes.group() as start,
        ):
            lanes = {lane: manager.Lock() for lane in wave}
            models = [
                _Processes(name, lock, start, folder) for lane, lock in lanes.items() for name in lane if name in names
            ]
            concurrent.futures.wait([each for model in models for each in model.first_steps])
            for model in models:
                yield from model.rows()
