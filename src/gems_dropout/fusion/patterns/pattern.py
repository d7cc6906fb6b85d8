"""What a pattern is. It maps its steps to the arguments of a fused op, and that is all."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.fusion.saved_inputs import Outcome, Watch
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import TensorSpec


class Bias(enum.Enum):
    """What a pattern's kernels do with the bias of a bare Linear that makes their input."""

    IGNORED = enum.auto()
    SUMMED = enum.auto()  # They sum its gradient. The Linear adds it, so that an activation sees stock's very bits.
    ADDED = enum.auto()  # They add it too.


@dataclasses.dataclass(slots=True)
class Around:
    """What is known beyond a pattern's own steps."""

    watch: Watch  # for an input that the kernel saves where stock does not
    bias: torch.Tensor | None = None  # to be treated as `Pattern.bias` says
    owns_input: bool = False  # No other code sees the input.
    owns_output: bool = False  # Nothing but a bare Linear gets the output, so nothing will change it in place.


def check_bias(input: TensorSpec, bias: TensorSpec | None) -> None:
    if bias and bias.shape != input.shape[-1:]:
        raise Declined("its Linear's bias broadcasts")


def _always(*steps: object) -> bool:
    return True


def _never(*steps: object) -> bool:
    return False


class Pattern(NamedTuple):
    """Its three questions are asked of guessed steps, when the model is read. What is unknown then is None."""

    name: str
    kinds: tuple[type, ...]  # of its steps, in order
    run: Callable[..., Outcome]  # run(input, around, *steps)
    fits: Callable[..., bool] = _always
    bias: Bias = Bias.SUMMED
    gains_by_owning_input: Callable[..., bool] = _never
    gains_by_owning_output: Callable[..., bool] = _never
