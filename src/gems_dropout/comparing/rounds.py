"""Takes turns between stock and us. The step's number alone decides, so that all ranks switch together."""

import contextlib
import itertools
import random
from collections.abc import Callable

from gems_dropout.backend.switch import switched_off
from gems_dropout.comparing.meters import Meter, Step
from gems_dropout.comparing.results import Comparison, Pair, estimate
from gems_dropout.fusion.pausing import fusion_paused

OURS, STOCK = False, True
WARM_UP = [OURS] * 8 + [STOCK] * 3  # Ours compile kernels, and look twice at what they save.
PAIRS, ROUND_STEPS = 10, 4

# In an order that no pattern in the job's own steps can follow.
_ORDERS = random.Random(0).sample([(OURS, STOCK), (STOCK, OURS)] * (PAIRS // 2), PAIRS)
_IS_STOCK = [*WARM_UP, *[each for order in _ORDERS for each in order for _ in range(ROUND_STEPS)]]
STEPS = len(_IS_STOCK)

Suspend = Callable[[], contextlib.AbstractContextManager]


class Rounds:
    """It is made before the first step, with ours switched on, and leaves them on."""

    def __init__(self, label: str, suspend_more: Suspend = contextlib.nullcontext) -> None:
        self._label, self._suspend_more = label, suspend_more
        self._stock = contextlib.ExitStack()
        self._meter: Meter | None = None
        self._steps: list[Step] = []  # after the warm-up
        self.steps_done = 0

    @property
    def is_warming_up(self) -> bool:
        return self.steps_done < len(WARM_UP)

    @property
    def is_done(self) -> bool:
        return self.steps_done == STEPS

    def end_step(self, meter: Callable[[], Meter]) -> None:
        """`meter()` is called once, when the warm-up is over."""
        was_stock = _IS_STOCK[self.steps_done]
        self.steps_done += 1
        if self._meter:
            self._steps.append(self._meter.end_step())
        if self.is_done:
            return self.close()
        if _IS_STOCK[self.steps_done] != was_stock:
            self._stock.close()
            for block in () if was_stock else (switched_off, fusion_paused, self._suspend_more):
                self._stock.enter_context(block())
        if not self.is_warming_up:
            self._meter = self._meter or meter()
            self._meter.begin_step()

    def close(self) -> None:
        self._stock.close()
        if self._meter:
            self._meter.close()

    def result(self) -> Comparison:
        """A round's first step pays for the switch, and is left out."""
        starts = range(0, len(self._steps), ROUND_STEPS)
        rounds = iter([[step.reading() for step in self._steps[at + 1 : at + ROUND_STEPS]] for at in starts])
        pairs = [dict(zip(order, itertools.islice(rounds, 2), strict=True)) for order in _ORDERS]
        return estimate([Pair(stock=each[STOCK], ours=each[OURS]) for each in pairs], self._label)
