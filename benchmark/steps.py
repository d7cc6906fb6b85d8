"""Whole training steps, with fused AdamW."""

import collections
import contextlib
import functools
import gc
import importlib.util
import math
import operator
import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import gems_dropout
from benchmark import timing
from benchmark.contenders import CUDNN, OURS, STOCK, WITHOUT_CUDNN, enabled
from benchmark.workloads import GROUPS, LIBRARIES, WORKLOADS, Workload
from gems_dropout.fusion.entries import MARK
from gems_dropout.fusion.marks import Mark

STOCK_AGAIN = "stock again"
FUSE = "+ fuse"
INDUCTOR = "inductor=True"
RECOMPUTED = "+ recompute_outputs"
ATTENTION = "attention=True"
VARIANTS = (STOCK, STOCK_AGAIN, OURS, FUSE)
WORTH_RECOMPUTING = ("bert 32x512", "t5 32x512", "bert 32x512, eager attention")
MODELS = [name for name in WORKLOADS if importlib.util.find_spec(LIBRARIES.get(name, "torch"))]
SDPA_BACKENDS = {  # by the node that each leaves in autograd's graph
    "ScaledDotProductFlashAttentionBackward0": "flash",
    "ScaledDotProductEfficientAttentionBackward0": "efficient",
    "ScaledDotProductCudnnAttentionBackward0": "cuDNN",
    "SafeSoftmaxBackward0": "math",
}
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
        gems_dropout.fuse(self.model, **self.workload.fuse_settings)
        return {each: vars(each).pop(MARK) for each in self.model.modules() if MARK in vars(each)}

    @contextlib.contextmanager
    def _switched(self, variant: str) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if variant in (OURS, RECOMPUTED, FUSE):
                stack.enter_context(enabled())
            if variant == ATTENTION:
                stack.enter_context(enabled(attention=True))
            if self.workload.avoids_cudnn:
                first = [SDPBackend.CUDNN_ATTENTION] * (variant == CUDNN)
                stack.enter_context(sdpa_kernel([*first, *WITHOUT_CUDNN], set_priority=True))
            if variant == FUSE:
                for module, mark in self._marks.items():
                    vars(module)[MARK] = mark
                    stack.callback(vars(module).pop, MARK)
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

    def first_steps(self, variant: str) -> dict:
        """The peak is that from the variant's first step on. `stats()` then has the calls of the last."""
        is_changing = self.workload.choose_batch or (variant in (FUSE, INDUCTOR) and self.workload.skip_dropped)
        torch.cuda.reset_peak_memory_stats()
        first = self.seconds(variant, 1)
        self.seconds(variant, CHANGING_WARM_UP if is_changing else 1)
        gems_dropout.reset_stats()
        self.seconds(variant, 1)
        return {"first_step_seconds": first, "peak_bytes": torch.cuda.max_memory_allocated()}

    def sdpa_backends(self, variant: str) -> list[str]:
        """A profiler would show them too, but may slow all later launches."""
        with self._switched(variant):
            loss = self.forward(variant)  # A custom function's node lives only as long as its output.
        nodes, seen = {loss.grad_fn}, set()
        while nodes:
            seen |= nodes
            nodes = {each for node in nodes for each, _ in node.next_functions if each} - seen
        return [backend for name, backend in SDPA_BACKENDS.items() if any(each.name() == name for each in seen)]

    def seeded_outcome(self, variant: str) -> tuple[float, int]:
        """The loss and the generator's offset. Gradients would not do: SDPA's do not repeat under stock either."""
        torch.manual_seed(0)
        with self._switched(variant):
            return self.forward(variant).item(), torch.cuda.default_generators[0].get_offset()


def agree_within_rounding(outcome: tuple[float, int], stocks_outcome: tuple[float, int]) -> bool:
    (loss, offset), (stocks_loss, stocks_offset) = outcome, stocks_outcome
    return offset == stocks_offset and math.isclose(loss, stocks_loss, rel_tol=LOSS_TOLERANCE)


def _checked_row(trainer: Trainer, variant: str) -> dict:
    row, stats = {"peak_bytes": trainer.first_steps(variant)["peak_bytes"]}, gems_dropout.stats()
    if variant in (STOCK, CUDNN):
        row["sdpa"] = trainer.sdpa_backends(variant)
    if variant in (OURS, RECOMPUTED, ATTENTION):
        row["served"], row["handed_back"] = stats.triton_calls, stats.fallback_calls
    if variant == FUSE:
        row["served"], row["handed_back"] = trainer.fused_calls()
    if "served" in row:
        agree = operator.eq if variant in (OURS, RECOMPUTED) else agree_within_rounding
        row["equals_stock"] = agree(trainer.seeded_outcome(variant), trainer.seeded_outcome(STOCK))
    return row


def timed_rows(name: str, rows: dict[str, dict], seconds: Callable[[str, int], float]) -> list[dict]:
    """`seconds` runs a number of a variant's steps, and gives the time of one. Stock decides how many make a turn."""
    first = {variant: seconds(variant, 1) for variant in rows}
    fitting = TURN_SECONDS / first[STOCK]
    samplers = {variant: functools.partial(seconds, variant, max(round(fitting), 2)) for variant in rows}
    times = timing.in_turns(samplers, TURNS if fitting > 2 else LONG_STEP_TURNS)
    return [{"model": name, "variant": each, "step_ms": times[each] * 1e3, **row} for each, row in rows.items()]


def measure(name: str) -> list[dict]:
    gc.collect()  # What is left of the last model would count in the peaks.
    torch.cuda.empty_cache()
    trainer = Trainer(WORKLOADS[name])
    variants = VARIANTS + (ATTENTION, CUDNN) * (name in GROUPS["SDPA"]) + (RECOMPUTED,) * (name in WORTH_RECOMPUTING)
    return timed_rows(name, {variant: _checked_row(trainer, variant) for variant in variants}, trainer.seconds)
