"""Counts what ran in Triton and what went to stock."""

import collections
import dataclasses

from gems_dropout.backend.table import OPS


@dataclasses.dataclass
class OpStats:
    triton_calls: int = 0
    stock_calls: dict[str, int] = dataclasses.field(default_factory=dict)  # by reason
    bytes_not_saved: int = 0  # masks and noise that stock would have held for backward


counters = {name: OpStats(stock_calls=collections.defaultdict(int)) for name in OPS}


def stats() -> dict[str, OpStats]:
    """A snapshot, by aten name, of every op's calls since the start or the last `reset_stats()`."""
    return {name: dataclasses.replace(live, stock_calls=dict(live.stock_calls)) for name, live in counters.items()}


def reset_stats() -> None:
    for live in counters.values():
        live.triton_calls = live.bytes_not_saved = 0
        live.stock_calls.clear()


def stats_table() -> str:
    lines = [f"{'op':<24}{'Triton':>8}{'stock':>8}{'MiB not saved':>15}  why stock"]
    for name, op in stats().items():
        if op.triton_calls or op.stock_calls:
            reasons = "; ".join(f"{reason} ({count})" for reason, count in op.stock_calls.items())
            counts = f"{op.triton_calls:>8}{sum(op.stock_calls.values()):>8}{op.bytes_not_saved / 2**20:>15.1f}"
            lines.append(f"{name:<24}{counts}  {reasons}".rstrip())
    return "\n".join(lines if len(lines) > 1 else [*lines, "(no dropout call reached the backend)"])
