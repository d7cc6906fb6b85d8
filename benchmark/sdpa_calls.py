"""One call of SDPA with its backward. cuDNN is off for every contender but itself, as current PyTorch chooses."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gems_dropout
from benchmark import timing
from benchmark.cases import P
from benchmark.contenders import CUDNN, OURS, STOCK, WITHOUT_CUDNN, enabled

AT_ZERO = "stock, p = 0"
TOLERANCE = 2**-6  # of a result's norm. Another mask is off by a third.


class Call(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, heads, queries and head dimension
    mask: str = ""  # a key of MASKS
    target: float | None = None
    keys: int | None = None
    shared_heads: int | None = None
    dtype: torch.dtype = torch.bfloat16

    @property
    def name(self) -> str:
        keys, heads = self.keys and f"{self.keys} keys", self.shared_heads and f"{self.shared_heads} heads of keys"
        dtype = self.dtype != torch.bfloat16 and str(self.dtype).removeprefix("torch.")
        return ", ".join(filter(None, [" x ".join(map(str, self.shape)), keys, heads, self.mask, dtype]))


def _padding(batch: int, heads: int, queries: int, keys: int) -> torch.Tensor:
    lengths = torch.linspace(keys, keys * 3 // 4, batch).long()
    return torch.arange(keys) < lengths.view(-1, 1, 1, 1)


MASKS: dict[str, Callable[..., torch.Tensor | None]] = {
    "": lambda *_: None,
    "causal": lambda *_: None,
    "padding": _padding,
    "padding for each query": lambda *sizes: _padding(*sizes).repeat(1, 1, sizes[2], 1),
    "trained bias": lambda _, *sizes: torch.randn(1, *sizes),
    "permuted bias": lambda _, heads, *sizes: torch.randn(1, *sizes, heads).permute(0, 3, 1, 2),
}
CALLS = [
    Call((32, 12, 512, 64), "padding", 0.36),
    Call((32, 12, 512, 64), "padding for each query", 0.36),
    Call((2, 12, 4096, 64), "padding", 0.33),
    Call((48, 12, 333, 64), "padding", 0.42),
    Call((96, 12, 128, 64), "padding", 0.55),
    Call((32, 8, 512, 64), "trained bias", 0.38),
    Call((32, 8, 512, 64), "permuted bias", 0.13),
    Call((32, 12, 512, 64), "", 0.70),
    Call((16, 12, 1024, 64), "causal", 0.72),
    Call((4, 16, 4096, 128), "causal", 0.72),
    Call((1, 8, 8192, 64), "causal"),
    Call((1, 8, 32768, 64), "causal"),
    Call((64, 12, 384, 32), "padding"),
    Call((128, 12, 197, 64)),
    Call((64, 16, 257, 80), dtype=torch.float16),
    Call((32, 12, 100, 64), "padding", keys=1500),
    Call((4, 32, 2048, 128), "causal", shared_heads=8),
    Call((8, 16, 1024, 128), "padding for each query"),
    Call((4, 8, 1024, 256), "padding"),
    Call((4, 8, 2048, 256), "causal"),
    Call((16, 12, 512, 64), "padding", dtype=torch.float32),
    Call((2, 4, 64, 64), "padding"),
]
TOKENS, LENGTHS = 2**15, [2**power for power in range(7, 14)]
STOCKS_BACKENDS = {"causal": "flash", "padding": "efficient"}  # by the mask
SDPA_PARTS = {
    "sdpa_calls": CALLS,
    "sdpa_lengths": [Call((TOKENS // length, 12, length, 64), mask) for mask in STOCKS_BACKENDS for length in LENGTHS],
}


def _operands(call: Call) -> list[torch.Tensor | None]:
    """With the heads inside the tokens, as a projection leaves them."""
    batch, heads, queries, depth = call.shape
    keys, shared = call.keys or queries, call.shared_heads or heads
    with torch.device("cuda"):
        sizes = (queries, heads), (keys, shared), (keys, shared)
        factors = [torch.randn(batch, *each, depth, dtype=call.dtype).transpose(1, 2) for each in sizes]
        mask = MASKS[call.mask](batch, heads, queries, keys)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(call.dtype).requires_grad_()
    return [*[each.requires_grad_() for each in factors], mask]


def _both_ways(call: Call, operands: list, grad: torch.Tensor, p: float) -> tuple[torch.Tensor, ...]:
    output = F.scaled_dot_product_attention(*operands, p, call.mask == "causal", enable_gqa=bool(call.shared_heads))
    trained = [each for each in operands if each is not None and each.requires_grad]
    return output.detach(), *torch.autograd.grad(output, trained, grad)


@contextlib.contextmanager
def _as(contender: str):
    backends = SDPBackend.CUDNN_ATTENTION if contender == CUDNN else WITHOUT_CUDNN
    with sdpa_kernel(backends), enabled(attention=True) if contender == OURS else contextlib.nullcontext():
        yield


def _runners(call: Call) -> dict[str, Callable[[], tuple]]:
    operands = _operands(call)
    both_ways = functools.partial(_both_ways, call, operands, torch.randn_like(operands[0]))
    settings = torch.backends.cuda.SDPAParams(*operands, P, call.mask == "causal", bool(call.shared_heads))
    rates = {STOCK: P, OURS: P, AT_ZERO: 0.0} | (
        {CUDNN: P} if torch.backends.cuda.can_use_cudnn_attention(settings) else {}
    )
    return {contender: functools.partial(both_ways, p) for contender, p in rates.items()}


def warm_up(call: Call) -> None:
    with _as(OURS):
        _runners(call)[OURS]()


def _equals_stock(runners: dict) -> bool:
    outcomes = []
    for contender in (OURS, STOCK):
        torch.manual_seed(0)
        with _as(contender):
            outcomes.append((runners[contender](), torch.cuda.default_generators[0].get_offset()))
    (found, offset), (expected, stocks_offset) = outcomes
    pairs = ((ours.float(), stocks.float()) for ours, stocks in zip(found, expected, strict=True))
    return offset == stocks_offset and all((ours - stocks).norm() < TOLERANCE * stocks.norm() for ours, stocks in pairs)


def _on_the_device(run: Callable[[], tuple], contender: str) -> dict:
    with _as(contender):
        gems_dropout.reset_stats()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run()
        row = {"peak_bytes": torch.cuda.max_memory_allocated() - held}
        row["is_served"] = bool(gems_dropout.stats()["scaled_dot_product_attention"].triton_calls)
        return row | {"device_us": timing.device_time(lambda: run, 3)}


def measure(call: Call) -> list[dict]:
    runners = _runners(call)
    is_right = _equals_stock(runners)
    rows = {contender: _on_the_device(run, contender) for contender, run in runners.items()}
    rows[OURS]["equals_stock"] = is_right
    count = max(min(round(5000 / rows[STOCK]["device_us"]), 30), 1)
    samplers = {
        contender: functools.partial(timing.wall_time, lambda run=run: run, count, functools.partial(_as, contender))
        for contender, run in runners.items()
    }
    times = timing.in_turns(samplers, 5)
    return [{"case": call.name, "contender": each, "wall_us": times[each], **row} for each, row in rows.items()]
