"""What a pattern is. It maps its steps to the arguments of a fused op, and that is all."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.runtime.declining import Declined

Outcome = torch.Tensor | Declined


class Bias(enum.Enum):
    """What a pattern's kernels do with the bias of a bare Linear that makes their input."""

    IGNORED = enum.auto()
    SUMMED = enum.auto()  # They sum its gradient. The Linear adds it, so that an activation sees stock's very bits.
    ADDED = enum.auto()  # They add it too.


class Around(NamedTuple):
    """What is known beyond a pattern's own steps."""

    bias: torch.Tensor | None = None  # to be treated as `Pattern.bias` says
    owns_input: bool = False  # No other code sees the input.
    owns_output: bool = False  # Nothing but a Linear gets the output, so nothing will change it in place.


class Pattern(NamedTuple):
    name: str
    kinds: tuple[type, ...]  # of its steps, in order
    run: Callable[..., Outcome]  # run(input, around, *steps)
    fits: Callable[..., bool] = lambda *steps: True  # is asked when the model is read. What is unknown then is None.
    bias: Bias = Bias.SUMMED
    saves_input: bool = False  # where stock may not, so that changing the input afterwards would be an error
