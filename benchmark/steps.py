"""Whole training steps, with fused AdamW."""

import collections
import contextlib
import functools
import gc
import importlib.util
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import gems_dropout
from benchmark import timing
from benchmark.contenders import COMPILED, CUDNN, OURS, STOCK, WITHOUT_CUDNN, enabled
from benchmark.networks import hand_written_encoder
from benchmark.workloads import LIBRARIES, WORKLOADS, Workload
from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.marks import Mark

STOCK_AGAIN = "stock again"
RECOMPUTED = "+ recompute_outputs"
FUSE = "+ fuse"
ATTENTION = "attention=True"
ATTENTION_AND_FUSE = "attention=True, fuse"
FUSED = "fused modules"
DROPOUT_OFF = "stock, dropout off"
VARIANTS = (STOCK, STOCK_AGAIN, OURS, FUSE, RECOMPUTED, DROPOUT_OFF)
HAND_WRITTEN = "hand-written encoder 32x512"
MODELS = [name for name in (*WORKLOADS, HAND_WRITTEN) if importlib.util.find_spec(LIBRARIES.get(name, "torch"))]
LOSS_TOLERANCE = 2**-7  # two steps of bf16
TURN_SECONDS = 0.15
TURNS = 12
# For steps that differ in their lengths or their kept samples. Each size has a first call, and a peak of its own.
CHANGING_WARM_UP = 30
LONG_STEP_TURNS = 4  # A step that fills half a turn waits for the GPU, and varies little.


class Trainer:
    def __init__(self, make: Callable[[], Workload]) -> None:
        with torch.device("cuda"):
            self.workload = make()
        self.model, self.loss = self.workload.model, self.workload.loss
        trained = [parameter for parameter in self.model.train().parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)
        self._steps_done = collections.Counter[str]()  # by variant, so that all get the same batches

    @functools.cached_property
    def _marks(self) -> dict[torch.nn.Module, Mark]:
        """Putting these back keeps their graphs, which fusing anew for every turn would not."""
        workload = self.workload
        gems_dropout.fuse(self.model, even_at_zero=workload.even_at_zero, skip_dropped=workload.skip_dropped)
        return {each: vars(each).pop(MARK) for each in self.model.modules() if MARK in vars(each)}

    @contextlib.contextmanager
    def _switched(self, variant: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if variant in (OURS, RECOMPUTED, FUSE):
                stack.enter_context(enabled())
            if variant in (ATTENTION, ATTENTION_AND_FUSE):
                stack.enter_context(enabled(attention=True))
            if self.workload.avoids_cudnn:
                first = [SDPBackend.CUDNN_ATTENTION] * (variant == CUDNN)
                stack.enter_context(sdpa_kernel([*first, *WITHOUT_CUDNN], set_priority=True))
            if variant in (FUSE, ATTENTION_AND_FUSE):
                for module, mark in self._marks.items():
                    vars(module)[MARK] = mark
                    stack.callback(vars(module).pop, MARK)
            for module in self.model.modules() if variant == DROPOUT_OFF else ():
                for name in ("p", "dropout", "drop_prob"):  # The second is attention's.
                    if isinstance(p := getattr(module, name, None), float):
                        stack.callback(setattr, module, name, p)
                        setattr(module, name, 0.0)
            yield

    def fused_calls(self) -> tuple[int, int]:
        """How many calls of fused modules ran fused in one step, and how many did not."""
        with self._switched(FUSE):
            before = gems_dropout.fusion_report(self.model)
            self.forward(FUSE).backward()
            self.optimizer.zero_grad()
            both = zip(before, gems_dropout.fusion_report(self.model), strict=True)
            pairs = [(then, now) for then, now in both if now.pattern]
        fused = sum(now.fused_calls - then.fused_calls for then, now in pairs)
        return fused, sum(now.unfused_calls - then.unfused_calls for then, now in pairs)

    def forward(self, variant: str) -> torch.Tensor:
        recomputing = gems_dropout.recompute_outputs() if variant == RECOMPUTED else contextlib.nullcontext()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.workload.autocast), recomputing:
            return self.loss()

    def step(self, variant: str) -> None:
        if self.workload.choose_batch:
            self.workload.choose_batch(self._steps_done[variant])
        self._steps_done[variant] += 1
        self.forward(variant).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def seconds(self, variant: str, steps: int) -> float:
        """For each of several steps, run back to back."""
        with self._switched(variant):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(steps):
                self.step(variant)
            torch.cuda.synchronize()
            return (time.perf_counter() - started) / steps

    def peak_bytes(self, variant: str) -> int:
        """From the variant's first step on. `stats()` then has the calls of the last."""
        is_changing = self.workload.choose_batch or (variant == FUSE and self.workload.skip_dropped)
        torch.cuda.reset_peak_memory_stats()
        self.seconds(variant, CHANGING_WARM_UP if is_changing else 2)
        gems_dropout.reset_stats()
        self.seconds(variant, 1)
        return torch.cuda.max_memory_allocated()

    def seeded_outcome(self, variant: str) -> tuple[float, int]:
        """The loss and the generator's offset. Gradients would not do: SDPA's do not repeat under stock either."""
        torch.manual_seed(0)
        with self._switched(variant):
            return self.forward(variant).item(), torch.cuda.default_generators[0].get_offset()


def attentions_calls() -> dict[str, int]:
    stats = gems_dropout.stats()["scaled_dot_product_attention"]
    return {"served": stats.triton_calls, "handed_back": sum(stats.stock_calls.values())}


def _one_step(trainer: Trainer, variant: str) -> dict:
    row = {"peak_bytes": trainer.peak_bytes(variant)}
    if variant in (OURS, RECOMPUTED):
        stats = gems_dropout.stats()
        row["served"], row["handed_back"] = stats.triton_calls, stats.fallback_calls
        row["equals_stock"] = trainer.seeded_outcome(variant) == trainer.seeded_outcome(STOCK)
    if variant == ATTENTION:
        row |= attentions_calls()
    if variant == FUSE:
        row["served"], row["handed_back"] = trainer.fused_calls()
    if variant in (FUSE, ATTENTION, ATTENTION_AND_FUSE):
        (loss, offset), (stocks_loss, stocks_offset) = map(trainer.seeded_outcome, (variant, STOCK))
        row["equals_stock"] = offset == stocks_offset and math.isclose(loss, stocks_loss, rel_tol=LOSS_TOLERANCE)
    return row


def seconds_in_turns(variants: dict[str, Callable[[int], float]]) -> dict[str, float]:
    """Each takes a number of steps, and gives the time of one. The first variant decides how many make a turn."""
    first, *_ = [seconds(1) for seconds in variants.values()]
    fitting = TURN_SECONDS / first
    samplers = {name: functools.partial(seconds, max(round(fitting), 2)) for name, seconds in variants.items()}
    return timing.in_turns(samplers, TURNS if fitting > 2 else LONG_STEP_TURNS)


def free_the_last_model() -> None:
    """What is left of it would count in the peaks."""
    gc.collect()
    torch.cuda.empty_cache()


def measure(name: str) -> list[dict]:
    free_the_last_model()
    trainers = dict.fromkeys(VARIANTS, Trainer(WORKLOADS.get(name, hand_written_encoder)))
    if name == HAND_WRITTEN:
        trainers[COMPILED] = Trainer(functools.partial(hand_written_encoder, compiled=True))
        trainers[FUSED] = Trainer(functools.partial(hand_written_encoder, fused=True))
        for variant, trainer in trainers.items():
            trainer.seconds(variant, 1)  # Every peak then holds the same three models and optimizers.
    return rows_of(name, trainers)


def rows_of(name: str, trainers: dict[str, Trainer]) -> list[dict]:
    rows = {variant: _one_step(trainer, variant) for variant, trainer in trainers.items()}
    times = seconds_in_turns({variant: functools.partial(each.seconds, variant) for variant, each in trainers.items()})
    return [
        {"model": name, "variant": variant, "step_ms": times[variant] * 1e3, **row} for variant, row in rows.items()
    ]
