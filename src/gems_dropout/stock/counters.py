"""The live numbers behind `stats()`."""

from gems_dropout.runtime.declining import declined_calls
from gems_dropout.runtime.plan import Counter
from gems_dropout.stock.table import OPS, SDPA


class Counters:
    """One op's numbers, where both replayers can add to them."""

    def __init__(self, op: str) -> None:
        self.triton_calls, self.bytes_not_saved = Counter(), Counter()
        self.stock_calls = declined_calls[op]


counters = {name: Counters(name) for name in (*OPS, SDPA)}
