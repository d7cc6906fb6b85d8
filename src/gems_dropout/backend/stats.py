"""Counts what ran in Triton and what went to stock."""

import collections
import dataclasses
from collections.abc import Iterable

from gems_dropout.recompute.stand_ins import Savings, savings
from gems_dropout.runtime.reasons import NOTHING_TO_DRAW
from gems_dropout.runtime.wording import counted, table
from gems_dropout.stock.counters import counters


@dataclasses.dataclass
class OpStats:
    triton_calls: int = 0
    stock_calls: dict[str, int] = dataclasses.field(default_factory=dict)  # by reason
    bytes_not_saved: int = 0  # masks and noise that stock would have held for backward
    outputs_rebuilt: int = 0  # by `recompute_outputs()`
    output_bytes_not_saved: int = 0


def _fallbacks(op: OpStats) -> dict[str, int]:
    return {reason: count for reason, count in op.stock_calls.items() if reason != NOTHING_TO_DRAW}


class Stats(dict[str, OpStats]):
    """It prints as a table of the ops that had something to draw."""

    @property
    def triton_calls(self) -> int:
        return sum(op.triton_calls for op in self.values())

    @property
    def idle_calls(self) -> int:
        """Those that had nothing to draw, as in eval, which are no failure."""
        return sum(op.stock_calls.get(NOTHING_TO_DRAW, 0) for op in self.values())

    @property
    def fallback_calls(self) -> int:
        return sum(sum(_fallbacks(op).values()) for op in self.values())

    def rows(self) -> str:
        rows = []
        for name, op in self.items():
            fallbacks = _fallbacks(op)
            if op.triton_calls or fallbacks:
                why = "; ".join(f"{reason} ({count})" for reason, count in fallbacks.items())
                rows.append((name, op.triton_calls, sum(fallbacks.values()), op.bytes_not_saved / 2**20, why))
        lines = [table(("op", "Triton", "stock", "MiB not saved", "why stock"), rows)] if rows else []
        if rebuilt := sum(op.outputs_rebuilt for op in self.values()):
            saved = sum(op.output_bytes_not_saved for op in self.values()) / 2**20
            lines.append(f"recompute_outputs(): {rebuilt} outputs rebuilt, {saved:.1f} MiB not saved")
        return "\n".join(lines)

    def __str__(self) -> str:
        idle = f"{counted(self.idle_calls, 'call')} had nothing to draw, as in eval or at p = 0" * bool(self.idle_calls)
        return "\n".join(filter(None, [self.rows(), idle])) or "(no dropout call reached the backend)"

    __repr__ = __str__


def stats() -> Stats:
    """A snapshot, by aten name, of every op's calls since the start or the last `reset_stats()`."""
    return Stats(
        {
            name: OpStats(
                live.triton_calls.value,
                {reason: counter.value for reason, counter in live.stock_calls.items() if counter.value},
                live.bytes_not_saved.value,
                **vars(savings.get(name, Savings())),
            )
            for name, live in counters.items()
        }
    )


def reset_stats() -> None:
    savings.clear()
    for live in counters.values():
        for counter in (live.triton_calls, live.bytes_not_saved, *live.stock_calls.values()):
            counter.value = 0


def summed(snapshots: Iterable[dict[str, OpStats]]) -> Stats:
    total = Stats({name: OpStats(stock_calls=collections.Counter()) for name in counters})
    for snapshot in snapshots:
        for name, op in snapshot.items():
            for field, count in vars(op).items():
                vars(total[name])[field] += collections.Counter(count) if isinstance(count, dict) else count
    return total
