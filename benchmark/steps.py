"""Whole training steps, forward and backward, in bf16."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

import gems_dropout
from benchmark.contenders import BACKENDS, COMPILED, OURS, STOCK
from benchmark.networks import Architecture, encoder_stack, lora_stack

RECOMPUTED = "+ recompute_outputs"
NO_DROPOUT = "dropout off"
FUSED = "fused modules"
MEMORY_VARIANTS = (STOCK, OURS, RECOMPUTED, NO_DROPOUT)
TURNS = 7

# By name: the model, its batch and length, and how many steps to time in each turn.
MODELS = {
    "BERT-base": (lambda: Architecture("bert"), (64, 512), 1),
    "T5-small": (lambda: Architecture("t5"), (64, 512), 1),
    "GPT-2": (lambda: Architecture("gpt2"), (32, 512), 1),
    "BERT-base, SDPA": (lambda: Architecture("bert", "sdpa"), (64, 512), 1),
    "LoRA stack": (lora_stack, (32, 512), 1),
    "BERT-base, small batch": (lambda: Architecture("bert"), (8, 128), 12),
    "BERT-base, middle batch": (lambda: Architecture("bert"), (96, 128), 4),
    "encoder stack": (encoder_stack, (64, 512), 1),
}


@contextlib.contextmanager
def _variant(name: str, model: torch.nn.Module) -> Iterator[None]:
    model.train(name != NO_DROPOUT)
    with contextlib.ExitStack() as stack:
        if name in BACKENDS:
            stack.enter_context(BACKENDS[name]())
        if name == RECOMPUTED:
            stack.enter_context(gems_dropout.use_gems())
            stack.enter_context(gems_dropout.recompute_outputs())
        yield


def _build(make: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with torch.device("cuda"):
        return make().bfloat16()


def _step(model: torch.nn.Module, input: torch.Tensor) -> float:
    model.zero_grad()
    input.grad = None
    torch.manual_seed(0)
    torch.cuda.synchronize()
    started = time.perf_counter()
    model(input).float().sin().mean().backward()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3


def _gradients(model: torch.nn.Module) -> list[torch.Tensor]:
    return [parameter.grad.cpu() for parameter in model.parameters() if parameter.grad is not None]


def measure(name: str) -> list[dict]:
    make, shape, repeats = MODELS[name]
    variants = dict.fromkeys(MEMORY_VARIANTS if shape[1] == 512 else (STOCK, *BACKENDS), model := _build(make))
    if make is encoder_stack:
        variants = {STOCK: model, OURS: model, COMPILED: _build(functools.partial(make, compiled=True))}
        variants[FUSED] = _build(functools.partial(make, fused=True))
    input, rows, stock = model.example(*shape), {}, []
    for variant, model in variants.items():
        with _variant(variant, model):
            _step(model, input)
            stock = stock or _gradients(model)
            torch.cuda.reset_peak_memory_stats()
            _step(model, input)
        row = rows[variant] = {"model": name, "shape": shape, "variant": variant}
        row["peak_bytes"] = torch.cuda.max_memory_allocated()
        # Stock is compared with its own earlier step, which shows whether the model repeats at all.
        if variant in (STOCK, *BACKENDS, RECOMPUTED):
            row["gradients_equal"] = all(map(torch.equal, _gradients(model), stock))
        model.zero_grad()
    times = {variant: [] for variant in variants}
    for _ in range(TURNS):  # In turns, so that drift touches all alike.
        for variant, model in variants.items():
            with _variant(variant, model):
                times[variant] += [_step(model, input) for _ in range(repeats)]
    return [row | {"step_ms": statistics.median(times[variant])} for variant, row in rows.items()]
