"""Takes turns between stock and us. The step's number alone decides, so that all ranks switch together."""

import contextlib
import random
from collections.abc import Callable

from gems_dropout.backend.switch import switched_off
from gems_dropout.comparing.meters import Meter, Step
from gems_dropout.comparing.results import Comparison, Pair, Side, estimate
from gems_dropout.fusion.pausing import fusion_paused
from gems_dropout.tiling.strides import cdiv

OURS, STOCK = False, True
WARM_UP = [OURS, OURS, STOCK]
PAIRS, ROUND_STEPS = 11, 4

# In an order that no pattern in the job's own steps can follow.
_ORDERS = random.Random(0).sample([(OURS, STOCK), (STOCK, OURS)] * cdiv(PAIRS, 2), PAIRS)
_IS_STOCK = [*WARM_UP, *[each for order in _ORDERS for each in order for _ in range(ROUND_STEPS)]]
STEPS = len(_IS_STOCK)
LEAST_STEPS = len(WARM_UP) + ROUND_STEPS + 2  # that give a time for each side

Suspend = Callable[[], contextlib.AbstractContextManager]


class Rounds:
    """It is made before the first step, with ours switched on, and leaves them on."""

    def __init__(self, ours: Side, suspend_more: Suspend = contextlib.nullcontext) -> None:
        self._ours, self._suspend_more = ours, suspend_more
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
            if not was_stock:
                self.switch_to_stock()
        if not self.is_warming_up:
            self._meter = self._meter or meter()
            self._meter.begin_step()

    def close(self) -> None:
        self._stock.close()
        if self._meter:
            self._meter.close()

    def switch_to_stock(self) -> None:
        for block in (switched_off, fusion_paused, self._suspend_more):
            self._stock.enter_context(block())

    def result(self) -> Comparison:
        """Of at least `LEAST_STEPS` steps. A round's first pays for the switch, and is left out."""
        assert self._meter
        readings = self._meter.readings(self._steps)
        rounds = [readings[at + 1 : at + ROUND_STEPS] for at in range(0, len(readings), ROUND_STEPS)]
        both = zip(_ORDERS, rounds[::2], rounds[1::2], strict=False)
        pairs = [Pair(first, second) if order[0] == STOCK else Pair(second, first) for order, first, second in both]
        return estimate([*filter(all, pairs)], self._ours)
