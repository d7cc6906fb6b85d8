"""From the steps' readings to a table and a verdict."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gems_dropout.comparing.meters import Reading
from gems_dropout.runtime.wording import table

LEAST_CHANGE = 0.01  # that a verdict names
LEAST_PAIRS = 5
STANDARD_ERRORS = 2.8  # Student's t for 95% with the least pairs

COMPILED = "nothing was compared, because the steps run under torch.compile, which would compile anew at each switch"


class Pair(NamedTuple):
    """Two rounds that followed each other."""

    stock: Sequence[Reading]
    ours: Sequence[Reading]


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The figures are those of a typical step. They are None where nothing was measured, and the verdict says why."""

    verdict: str
    label: str = ""  # of our side
    stock_ms: float | None = None
    ours_ms: float | None = None
    stock_peak_bytes: int | None = None
    ours_peak_bytes: int | None = None
    noise: float | None = None  # how far the ratio of the times may be off, as a share

    def __str__(self) -> str:
        if self.stock_ms is None or self.ours_ms is None:
            return self.verdict
        peaks = [each / 2**20 if each else "-" for each in (self.stock_peak_bytes, self.ours_peak_bytes)]
        rows: list = [("stock", self.stock_ms, peaks[0]), (self.label, self.ours_ms, peaks[1])]
        return f"{table(('', 'step, ms', 'peak, MiB'), rows)}\nnoise: {self.noise:.1%} of a step\n{self.verdict}"

    __repr__ = __str__


class _Estimate(NamedTuple):
    stock: float
    ours: float
    noise: float


def _slope(pairs: Sequence[Pair], value: Callable[[Reading], float]) -> float:
    """Of the value's logarithm over the size's. It is the median between steps of one side, so outliers have no say."""
    sides = [[each for pair in pairs for each in pair[side]] for side in (0, 1)]
    steps = [(a, b) for side in sides for a in side for b in side if a.size > b.size > 0]
    return statistics.median([math.log(value(a) / value(b)) / math.log(a.size / b.size) for a, b in steps] or [0])


def _estimate(pairs: Sequence[Pair], value: Callable[[Reading], float]) -> _Estimate:
    """Each step is first scaled to the usual size."""
    slope = _slope(pairs, value)
    usual = statistics.median(each.size for pair in pairs for side in pair for each in side)

    def level(steps: Sequence[Reading]) -> float:
        scales = [each.size / usual if each.size and usual else 1 for each in steps]
        return statistics.median(math.log(value(each) / by**slope) for each, by in zip(steps, scales, strict=True))

    stock, gaps = [level(each.stock) for each in pairs], [level(each.ours) - level(each.stock) for each in pairs]
    typical, noise = math.exp(statistics.fmean(stock)), STANDARD_ERRORS * statistics.stdev(gaps) / math.sqrt(len(gaps))
    return _Estimate(typical, typical * math.exp(statistics.fmean(gaps)), noise)


def _change(found: _Estimate | None, of: str) -> str | None:
    if found is None or abs(math.log(ratio := found.ours / found.stock)) <= max(found.noise, LEAST_CHANGE):
        return None
    return f"{abs(1 - ratio):.0%} {'less' if ratio < 1 else 'more'} {of}"


def _verdict(time: str | None, memory: str | None) -> str:
    if not (time or memory):
        return "No gain that we can measure."
    return f"A step takes {' and '.join(filter(None, [time, memory]))}" + (
        " than stock's." if time else " than stock's, in the same time as far as we can measure."
    )


def estimate(pairs: Sequence[Pair], label: str) -> Comparison:
    """If some steps held an evaluation and others did not, only the commoner kind counts. None that compiled does."""
    usual = statistics.mode(each.has_evaluated for pair in pairs for side in pair for each in side)

    def counts(step: Reading) -> bool:
        return step.has_evaluated == usual and not step.has_compiled

    kept = [Pair(*[[*filter(counts, side)] for side in pair]) for pair in pairs]
    kept = [pair for pair in kept if all(pair)]
    pairs = kept if len(kept) >= LEAST_PAIRS else pairs
    time = _estimate(pairs, lambda each: each.milliseconds)
    memory = _estimate(pairs, lambda each: each.peak_bytes) if pairs[0].stock[0].peak_bytes else None
    return Comparison(
        verdict=_verdict(_change(time, "time"), _change(memory, "memory")),
        label=label,
        stock_ms=time.stock,
        ours_ms=time.ours,
        stock_peak_bytes=round(memory.stock) if memory else None,
        ours_peak_bytes=round(memory.ours) if memory else None,
        noise=time.noise,
    )
