"""Costs that the host decides. As a program it prints those of the replayer that the environment chooses."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import gems_dropout
from benchmark import fusing, timing
from benchmark.cases import KEY, P
from benchmark.contenders import OURS, STOCK, enabled
from gems_dropout import functional
from gems_dropout.runtime.replayers.planned_function import forget_plans
from gems_dropout.stock import probes, selfcheck
from gems_dropout.stock.table import OPS

NATIVE, PYTHON, PYTHON_SERVING_ALL = "native replayer", "Python replayer", "Python replayer, min_elements=0"


class SmallCall(NamedTuple):
    name: str
    target: float | None  # over stock's time
    stock: timing.Prepare
    context: Callable[[], contextlib.AbstractContextManager] = enabled
    ours: timing.Prepare | None = None


def _input() -> torch.Tensor:
    return torch.randn(4, 16, 8, 8, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def _calling(function: Callable, *arguments: object, **keywords: object) -> timing.Prepare:
    return lambda: functools.partial(function, *arguments, **keywords)


def _aten_call(name: str) -> timing.Prepare:
    function = getattr(torch, name, None) or getattr(torch.ops.aten, name).default
    input, *rest = probes.example_arguments(OPS[name], _input(), P)
    return lambda: functools.partial(function, input.clone() if OPS[name].is_inplace else input, *rest)


@contextlib.contextmanager
def _idle():
    with gems_dropout.use_gems():
        pass
    yield
    gems_dropout.disable()


def _small_calls(*, is_native: bool) -> list[SmallCall]:
    input, unswitched = _input(), contextlib.nullcontext
    dropout, in_eval = _calling(F.dropout, input, P), _calling(F.dropout, input, P, False)
    keys = {"int key": KEY, "tensor key": torch.tensor([KEY], device="cuda"), "drawn key": None}
    explicit = {
        f"functional.dropout, {name}": _calling(functional.dropout, input, P, key=key) for name, key in keys.items()
    }
    if not is_native:
        return [
            SmallCall("Python replayer: F.dropout, falling back", None, dropout),
            SmallCall(
                "Python replayer: F.dropout, in Triton", None, dropout, functools.partial(enabled, min_elements=0)
            ),
            SmallCall("Python replayer: F.dropout in eval", None, in_eval),
            *(
                SmallCall(f"Python replayer: {name}", None, dropout, unswitched, ours)
                for name, ours in explicit.items()
            ),
        ]
    return [
        SmallCall("F.dropout", 0.85, dropout),
        *(SmallCall(name, 0.85, _aten_call(name)) for name in OPS),
        SmallCall("F.dropout in eval", 1.05, in_eval),
        SmallCall("stock's F.dropout between use_gems blocks", 1.03, dropout, _idle),
        *(SmallCall(name, 1.25, dropout, unswitched, ours) for name, ours in explicit.items()),
    ]


def small_calls() -> list[dict]:
    """Wall microseconds of one forward call on 4,096 bf16 elements that need a gradient."""
    rows = []
    for call in _small_calls(is_native=gems_dropout.runtime.is_native()):
        samplers = {
            STOCK: functools.partial(timing.wall_time, call.stock, timing.HOST_CALLS),
            OURS: functools.partial(timing.wall_time, call.ours or call.stock, timing.HOST_CALLS, call.context),
        }
        rows.append({"call": call.name, "target": call.target, **timing.in_turns(samplers, timing.HOST_TURNS)})
    return rows


def by_size() -> list[dict]:
    """Wall microseconds of `F.dropout` with its backward, in bf16."""
    contexts = {STOCK: contextlib.nullcontext, NATIVE: enabled}
    if not gems_dropout.runtime.is_native():
        serving_all = functools.partial(enabled, min_elements=0)
        contexts = {STOCK: contextlib.nullcontext, PYTHON: enabled, PYTHON_SERVING_ALL: serving_all}
    rows = []
    for count in [2**power for power in range(10, 29, 2)]:
        input = torch.randn(count, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        step = _calling(
            lambda input, grad: torch.autograd.grad(F.dropout(input, P), input, grad), input, input.detach()
        )
        samplers = {name: functools.partial(timing.wall_time, step, 30, context) for name, context in contexts.items()}
        times = timing.in_turns(samplers, timing.HOST_TURNS)
        rows += [{"count": count, "replayer": name, STOCK: times[STOCK], OURS: times[name]} for name in [*times][1:]]
    return rows


def _of_this_replayer() -> dict[str, list[dict]]:
    return {"calls": small_calls(), "sizes": by_size()}


def _of_the_python_replayer() -> dict[str, list[dict]]:
    command, environment = [sys.executable, "-m", __name__], os.environ | {"GEMS_DROPOUT_NATIVE": "0"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _median_us(calls: list[Callable[[], object]]) -> float:
    return statistics.median(timeit.timeit(call, number=1) for call in calls) * 1e6


def one_off_costs() -> list[dict]:
    """Host microseconds, with every kernel compiled."""

    def block() -> None:
        with gems_dropout.use_gems():
            pass

    def self_check() -> None:
        selfcheck.verdicts.clear()
        forget_plans()
        F.dropout(tokens, P)

    tokens = torch.randn(8 * 512 * 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    padded = [tokens[: 8 * length * 64].view(8, length, 64) for length in range(100, 500)]
    rows = [("Entering and leaving use_gems", 50, _median_us([block] * 500))]
    with enabled():
        rows.append(("The self-check of a kind of call", None, _median_us([self_check] * 5)))
        rows.append(("The first call with a new shape", 150, _median_us([_calling(F.dropout, x, P)() for x in padded])))
    return [{"cost": name, "target": target, "us": us} for name, target, us in rows + fusing.costs()]


def cpu_ms() -> dict[str, float]:
    """One forward call on 2^22 fp32 elements, on one thread."""
    input, threads = torch.randn(2**22), torch.get_num_threads()
    torch.set_num_threads(1)
    functions = {STOCK: F.dropout, OURS: functional.dropout}
    times = {name: _median_us([functools.partial(each, input, P)] * 5) / 1e3 for name, each in functions.items()}
    torch.set_num_threads(threads)
    return times


def measure() -> dict:
    ours, pythons = _of_this_replayer(), _of_the_python_replayer()
    return {**{name: ours[name] + pythons[name] for name in ours}, "costs": one_off_costs(), "cpu_ms": cpu_ms()}


if __name__ == "__main__":
    print(json.dumps(_of_this_replayer()))
