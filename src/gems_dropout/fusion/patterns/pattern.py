"""What a pattern is. It maps its steps to the arguments of a fused op, and that is all."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from gems_dropout.fusion.saved_inputs import Outcome, Watch
from gems_dropout.fusion.steps import DROPS, LinearStep
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import TensorSpec


@dataclasses.dataclass(slots=True)
class Around:
    """What is known beyond a pattern's own steps."""

    watch: Watch  # for an input that the kernel saves where stock does not
    bias: torch.Tensor | None = None  # of a leading Linear
    owns_input: bool = False  # No other code sees the input.
    owns_output: bool = False  # Nothing but a bare Linear gets the output, so nothing will change it in place.
    scale: object = None  # the factor of a leading scale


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
    # The kind of step that it also takes in, if one makes its input. Of a Linear its kernels sum the bias's gradient.
    lead: type | None = LinearStep
    adds_bias: bool = False  # Otherwise the Linear adds it, so that an activation sees stock's very bits.
    gains_by_owning_input: Callable[..., bool] = _never
    gains_by_owning_output: Callable[..., bool] = _never

    @property
    def drop_at(self) -> int:
        return next(at for at, kind in enumerate(self.kinds) if kind in DROPS)
