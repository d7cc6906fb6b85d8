"""Counts what ran in Triton and what went to stock."""

import collections
import dataclasses
from collections.abc import Iterable

from gems_dropout.recompute.stand_ins import Savings, savings
from gems_dropout.runtime.declining import declined_calls
from gems_dropout.runtime.plan import Counter
from gems_dropout.stock.table import OPS


@dataclasses.dataclass
class OpStats:
    triton_calls: int = 0
    stock_calls: dict[str, int] = dataclasses.field(default_factory=dict)  # by reason
    bytes_not_saved: int = 0  # masks and noise that stock would have held for backward
    outputs_rebuilt: int = 0  # by `recompute_outputs()`
    output_bytes_not_saved: int = 0


class Counters:
    """One op's numbers, where both replayers can add to them."""

    def __init__(self, op: str) -> None:
        self.triton_calls, self.bytes_not_saved = Counter(), Counter()
        self.stock_calls = declined_calls[op]


counters = {name: Counters(name) for name in OPS}


def stats() -> dict[str, OpStats]:
    """A snapshot, by aten name, of every op's calls since the start or the last `reset_stats()`."""
    return {
        name: OpStats(
            live.triton_calls.value,
            {reason: counter.value for reason, counter in live.stock_calls.items() if counter.value},
            live.bytes_not_saved.value,
            **vars(savings.get(name, Savings())),
        )
        for name, live in counters.items()
    }


def reset_stats() -> None:
    savings.clear()
    for live in counters.values():
        for counter in (live.triton_calls, live.bytes_not_saved, *live.stock_calls.values()):
            counter.value = 0


def summed(snapshots: Iterable[dict[str, OpStats]]) -> dict[str, OpStats]:
    total = {name: OpStats(stock_calls=collections.Counter()) for name in OPS}
    for snapshot in snapshots:
        for name, op in snapshot.items():
            for field, count in vars(op).items():
                vars(total[name])[field] += collections.Counter(count) if isinstance(count, dict) else count
    return total


def stats_table(ops: dict[str, OpStats]) -> str:
    lines = [f"{'op':<24}{'Triton':>8}{'stock':>8}{'MiB not saved':>15}  why stock"]
    for name, op in ops.items():
        if op.triton_calls or op.stock_calls:
            why = "; ".join(f"{reason} ({count})" for reason, count in op.stock_calls.items())
            counts = f"{op.triton_calls:>8}{sum(op.stock_calls.values()):>8}{op.bytes_not_saved / 2**20:>15.1f}"
            lines.append(f"{name:<24}{counts}  {why}".rstrip())
    if len(lines) == 1:
        lines.append("(no dropout call reached the backend)")
    if rebuilt := sum(op.outputs_rebuilt for op in ops.values()):
        saved = sum(op.output_bytes_not_saved for op in ops.values()) / 2**20
        lines.append(f"recompute_outputs(): {rebuilt} outputs rebuilt, {saved:.1f} MiB not saved")
    return "\n".join(lines)
