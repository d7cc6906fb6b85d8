"""What a pattern is."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Around(NamedTuple):
    """What is known beyond a pattern's own steps."""

    bias: Any = None  # of the Linear that made the input. It has been added, but its gradient is left to the kernel.
    owns_input: bool = False  # No other code sees the input.
    owns_output: bool = False  # Nothing but a Linear gets the output, so nothing will change it in place.


class Pattern(NamedTuple):
    name: str
    kinds: tuple[type, ...]  # of its steps, in order
    run: Callable[..., Any]  # run(input, around, *steps) gives what a `fused_kernel` gives.
    fits: Callable[..., bool] = lambda *steps: True  # is asked when the model is read. What is unknown then is None.
    sums_bias: bool = True  # whether it can take `Around.bias`
    saves_input: bool = False  # where stock may not, so that changing the input afterwards would be an error
