"""From the steps' readings to a table and a verdict."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gems_dropout.comparing.meters import Reading
from gems_dropout.runtime.wording import table, wrapped

LEAST_CHANGE = 0.01  # that a verdict names
LEAST_PAIRS = 5
STANDARD_ERRORS = {2: 12.7, 3: 4.3, 4: 3.2, LEAST_PAIRS: 2.8}  # Student's t for 95%, by the number of pairs
MAX_LEAD = 0.1  # of a step's time, by which a host that the GPU waits for gets ahead of it

COMPILED = "nothing was compared, because the steps run under torch.compile, which would compile anew at each switch"


class Side(NamedTuple):
    """Ours."""

    label: str
    inductor: str | None = None  # how the user would ask for that, unless it is on

    @property
    def remedies(self) -> list[str]:
        """For a step that waits for the host."""
        return ["a larger batch", *filter(None, [self.inductor])]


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
    is_slower: bool = False  # beyond the noise

    def __str__(self) -> str:
        if self.stock_ms is None or self.ours_ms is None:
            return self.verdict
        peaks = [each / 2**20 if each else "-" for each in (self.stock_peak_bytes, self.ours_peak_bytes)]
        rows: list = [("stock", self.stock_ms, peaks[0]), (self.label, self.ours_ms, peaks[1])]
        noise = "not known from so few steps" if self.noise == math.inf else f"{self.noise:.1%} of a step"
        return f"{table(('', 'step, ms', 'peak, MiB'), rows)}\nnoise: {noise}\n{wrapped(self.verdict, indent=0)}"

    __repr__ = __str__


class _Estimate(NamedTuple):
    stock: float
    ours: float
    noise: float

    @property
    def is_clear(self) -> bool:
        return abs(math.log(self.ours / self.stock)) > max(self.noise, LEAST_CHANGE)

    def change(self, of: str) -> str:
        ratio = self.ours / self.stock
        if abs(math.log(ratio)) <= LEAST_CHANGE:
            return f"the same {of}"
        return f"{abs(1 - ratio):.0%} {'less' if ratio < 1 else 'more'} {of}" + " (within the noise)" * (
            not self.is_clear
        )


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
    typical, errors = math.exp(statistics.fmean(stock)), STANDARD_ERRORS.get(min(len(gaps), LEAST_PAIRS))
    noise = errors * statistics.stdev(gaps) / math.sqrt(len(gaps)) if errors else math.inf
    return _Estimate(typical, typical * math.exp(statistics.fmean(gaps)), noise)


def _waits_for_the_host(steps: Sequence[Reading]) -> bool:
    leads = [each.lead_ms / each.milliseconds for each in steps if each.lead_ms is not None]
    return bool(leads) and statistics.median(leads) < MAX_LEAD


def _verdict(time: _Estimate, memory: _Estimate | None, ours: Sequence[Reading], remedies: Sequence[str]) -> str:
    changes = " and ".join([time.change("time"), *([memory.change("memory")] if memory else [])])
    host = f" It waits for the CPU, which hides what the GPU gains. Try {' or '.join(remedies)}."
    return f"Against stock, a step takes {changes}." + host * _waits_for_the_host(ours)


def estimate(pairs: Sequence[Pair], ours: Side) -> Comparison:
    """If some steps held an evaluation and others did not, only the commoner kind counts. None that compiled does."""
    usual = statistics.mode(each.has_evaluated for pair in pairs for side in pair for each in side)

    def counts(step: Reading) -> bool:
        return step.has_evaluated == usual and not step.has_compiled

    kept = [Pair(*[[*filter(counts, side)] for side in pair]) for pair in pairs]
    kept = [pair for pair in kept if all(pair)]
    pairs = kept if len(kept) >= min(LEAST_PAIRS, len(pairs) / 2) else pairs
    time = _estimate(pairs, lambda each: each.milliseconds)
    memory = _estimate(pairs, lambda each: each.peak_bytes) if pairs[0].stock[0].peak_bytes else None
    return Comparison(
        verdict=_verdict(time, memory, [each for pair in pairs for each in pair.ours], ours.remedies),
        label=ours.label,
        stock_ms=time.stock,
        ours_ms=time.ours,
        stock_peak_bytes=round(memory.stock) if memory else None,
        ours_peak_bytes=round(memory.ours) if memory else None,
        noise=time.noise,
        is_slower=time.is_clear and time.ours > time.stock,
    )
