"""`fuse(model, inductor=True)` and a compiled fused model, beside eager stock and plain `torch.compile`.

cuDNN's SDPA is off for all. Each variant has a process and empty caches of its own. They take their first steps side by
side, as far as the GPU's memory allows, and are then timed in turns.
"""

import concurrent.futures
import contextlib
import functools
import math
import multiprocessing
import os
import tempfile
import time
from typing import NamedTuple

import torch
import torch._functorch.config
from torch import nn

import gems_dropout
from benchmark import steps
from benchmark.compiled import GIB_AT_ONCE
from benchmark.contenders import COMPILED, STOCK
from benchmark.steps import CHANGING_WARM_UP, LOSS_TOLERANCE, STOCK_AGAIN, Trainer
from benchmark.workloads import WORKLOADS

INDUCTOR, FUSED_AND_COMPILED, BY_BLOCKS = "inductor=True", "fuse, torch.compile", "torch.compile by blocks"
OURS, PEERS = (INDUCTOR, FUSED_AND_COMPILED), (COMPILED, BY_BLOCKS)
FIRST_STEP_TARGET = 30  # seconds


class Model(NamedTuple):
    gib: int  # that one step takes
    targets: tuple[float, float]  # for `inductor=True`: time and peak over stock's


MODELS = {
    "bert 64x512": Model(15, (0.58, 0.88)),
    "t5 96x512, row-major bias": Model(17, (0.52, 0.72)),
    "mpnet 64x384": Model(21, (0.42, 0.50)),
    "bert 32x512, eager attention": Model(16, (0.42, 0.46)),
    "encoder 128x256": Model(5, (0.58, 0.79)),
    "lora 8x1024": Model(12, (0.50, 0.72)),
    "deit3-large 128, 0.4 throughout, skipping": Model(28, (0.52, 0.68)),
}


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that repeat."""
    children = [*model.children()]
    if isinstance(model, nn.ModuleList | nn.Sequential) and len(children) > 1 and len({*map(type, children)}) == 1:
        return children
    return [block for child in children for block in blocks_of(child)]


@functools.cache
def _trainer(name: str) -> Trainer:
    torch.manual_seed(0)
    return Trainer(lambda: WORKLOADS[name]()._replace(avoids_cudnn=True))


def _first_step(name: str, variant: str, caches: str) -> dict:
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor", TRITON_CACHE_DIR=f"{caches}/triton")
    torch._functorch.config.donated_buffer = True  # as users have it
    trainer = _trainer(name)
    workload = trainer.workload
    trainer.optimizer.param_groups[0]["lr"] = 0.0  # The weights stay the same in all processes.
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    if variant in OURS:
        settings = {"even_at_zero": workload.even_at_zero, "skip_dropped": workload.skip_dropped}
        gems_dropout.fuse(trainer.model, inductor=variant == INDUCTOR, **settings)
    if variant in (COMPILED, FUSED_AND_COMPILED):
        trainer.loss = torch.compile(workload.loss)
    for block in blocks_of(trainer.model) if variant == BY_BLOCKS else ():
        block.compile()
    trainer.seconds(variant, 1)
    row = {"first_step_seconds": time.perf_counter() - started}
    trainer.seconds(variant, CHANGING_WARM_UP if workload.choose_batch or workload.skip_dropped else 2)
    row["peak_bytes"], row["outcome"] = torch.cuda.max_memory_allocated(), trainer.seeded_outcome(variant)
    row["reasons"] = sorted(
        {site.reason for site in gems_dropout.fusion_report(trainer.model) if site.fused_calls} - {None}
    )
    torch.cuda.empty_cache()
    return row


def _seconds(name: str, variant: str, count: int) -> float:
    """The others' turns need the memory, so a first step takes it back."""
    trainer = _trainer(name)
    trainer.seconds(variant, 1)
    seconds = trainer.seconds(variant, count)
    torch.cuda.empty_cache()
    return seconds


def measure(name: str) -> list[dict]:
    workers, first_steps = {}, {}
    at_once = GIB_AT_ONCE // MODELS[name].gib
    with contextlib.ExitStack() as stack:
        for variant in (FUSED_AND_COMPILED, COMPILED, INDUCTOR, BY_BLOCKS, STOCK):  # The slowest to compile go first.
            while len(running := [each for each in first_steps.values() if not each.done()]) >= at_once:
                concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED)
            caches = stack.enter_context(tempfile.TemporaryDirectory())
            pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            workers[variant] = stack.enter_context(pool)
            first_steps[variant] = pool.submit(_first_step, name, variant, caches)
        rows = {variant: first_steps[variant].result() for variant in (STOCK, *OURS, *PEERS)}
        rows[STOCK_AGAIN], workers[STOCK_AGAIN] = dict(rows[STOCK]), workers[STOCK]

        def seconds(variant: str, count: int) -> float:
            return workers[variant].submit(_seconds, name, variant, count).result()

        times = steps.seconds_in_turns({variant: functools.partial(seconds, variant) for variant in rows})
    stocks_loss, stocks_offset = rows[STOCK]["outcome"]
    for variant, row in rows.items():
        loss, offset = row.pop("outcome")
        row |= {"model": name, "variant": variant, "step_ms": times[variant] * 1e3}
        if variant in OURS:
            row["equals_stock"] = offset == stocks_offset and math.isclose(loss, stocks_loss, rel_tol=LOSS_TOLERANCE)
    return [*rows.values()]
