"""What `fuse` costs the host: at each warm site, and once for a model."""

import copy
import functools
import timeit
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch
from torch import nn

import gems_dropout
from benchmark import timing
from gems_dropout.fusion.patterns import activation, norm, residual

WIDTH = 64
SITE_TARGET_US = 5


class _Parts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.dense, self.activate = nn.Linear(WIDTH, WIDTH), nn.GELU()
        self.dropout, self.norm = nn.Dropout(0.1), nn.LayerNorm(WIDTH)


class _Residual(_Parts):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.dropout(x)


class _Activation(_Parts):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.dropout(self.activate(x))


class _Norm(_Parts):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.dropout(x) + x)


class _NormAfterLinear(_Parts):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.norm(self.dropout(self.dense(x)) + x)


SITES = {
    "dropout, residual": (_Residual, residual),
    "activation, dropout": (_Activation, activation),
    "dropout, residual, norm": (_Norm, norm),
    "Linear, dropout, residual, norm": (_NormAfterLinear, norm),
}


def site_and_kernel(make: type[_Parts], pattern: ModuleType) -> tuple[Callable[[], object], Callable[[], object]]:
    """A fused `forward`, and the planned call that it comes down to, after the Linear's product if it has one."""
    module = gems_dropout.fuse(make().to(gems_dropout.device))
    x, weight = torch.randn(WIDTH, WIDTH, device=gems_dropout.device, requires_grad=True), module.dense.weight
    with mock.patch.object(pattern, "_fused", wraps=pattern._fused) as noted:
        module(x)
    kernel = functools.partial(pattern._fused, *noted.call_args.args, **noted.call_args.kwargs)
    with_product = lambda: (nn.functional.linear(x, weight), kernel())  # noqa: E731
    return functools.partial(module.forward, x), with_product if make is _NormAfterLinear else kernel


def _site_us(make: type[_Parts], pattern: ModuleType) -> float:
    calls = dict(zip(("site", "kernel"), site_and_kernel(make, pattern), strict=True))
    samplers = {
        name: functools.partial(timing.wall_time, lambda call=call: call, timing.HOST_CALLS)
        for name, call in calls.items()
    }
    times = timing.in_turns(samplers, timing.HOST_TURNS)
    return times["site"] - times["kernel"]


def costs() -> list[tuple[str, float | None, float]]:
    """Each with its target, in microseconds."""
    rows = [
        (f"A warm site over its kernel's call: {name}", SITE_TARGET_US, _site_us(*each)) for name, each in SITES.items()
    ]
    model = nn.Sequential(*[nn.TransformerEncoderLayer(8, 2, 16) for _ in range(1000)])
    copying = timeit.timeit(lambda: copy.deepcopy(model), number=1) * 1e6
    fusing = timeit.timeit(lambda: str(gems_dropout.fusion_report(gems_dropout.fuse(model))), number=1) * 1e6
    return [*rows, ("Copying 1,000 encoder layers", None, copying), ("Fusing and reporting them", copying, fusing)]
