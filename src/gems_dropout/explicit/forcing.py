"""Lets an `mc_dropout` block switch on our functions, which a `TorchFunctionMode` does not see."""

from collections.abc import Callable
from typing import Any

# Each maps a call's `p` and `training` to the `training` that applies.
blocks: list[Callable[[object, object], object]] = []


def training_for(p: object, training: object) -> Any:
    for block in tuple(blocks):  # Another thread may close its own meanwhile.
        training = block(p, training)
    return training
