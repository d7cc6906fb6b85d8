"""What a fused op's folder gives. The eager call, the library ops, autograd and `fuse`'s call all follow from it."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gems_dropout.ops.common.structs import Struct, T
from gems_dropout.runtime.floats import either
from gems_dropout.runtime.plan import Ints

Results = Sequence[T | None]


class Result(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Ints | None = None  # None means row-major.
    is_sum: bool = False  # over all rows
    is_returned: bool = True  # Otherwise it is only saved, and gets a gradient only in a second derivative.


class Drop(NamedTuple):
    """The mask as a formula gets it. Without `keep` it only scales."""

    keep: torch.Tensor | None
    scale: float

    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        if self.keep is None:
            return value if self.scale == 1 else value * self.scale
        return value * either(self.keep, self.scale, 0.0, value.dtype)


class Arguments(Struct):
    """As a user gives them, without p and the key. The first is `input`."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise for bad ones."""

    def has_kernel_shapes(self) -> bool:
        """False if the function first has to expand or add some that broadcast."""
        return True

    def as_call(self) -> Any:
        """The forward's call. Most ops need only one struct for both."""
        return self


class KernelCall(Struct):
    """All that one direction takes but the mask. The fields after those of its schema have defaults."""

    @property
    @abc.abstractmethod
    def mask_shape(self) -> Sequence[int]: ...

    @abc.abstractmethod
    def results(self) -> Sequence[Result | None]:
        """None for each that this call does not make."""

    def formula(self, drop: Drop) -> Results[torch.Tensor]:
        """In differentiable operations. The caller rounds them to their dtypes, and drops those that are not made.

        A forward that only `fuse` calls needs none, since the module's own code stands in for it.
        """
        raise NotImplementedError

    def completed(self) -> "KernelCall":
        """For a call that came through the schema, with those other fields set that its kernel needs."""
        return self


class BackwardCall(KernelCall):
    @abc.abstractmethod
    def gradients(self, results: Results) -> Mapping[str, object]:
        """By the name of the forward's input."""

    def without_plan(self) -> "BackwardCall":
        """As the formula and the library op take it. Here the first gradient may be None, if there is another."""
        return self


class ForwardCall(KernelCall):
    @abc.abstractmethod
    def backward(self, results: Results, needed: Collection[str]) -> BackwardCall:
        """Without its gradients, for the inputs of those names. The tensors in it are what autograd saves."""

    def needs_mask_again(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True)
class Direction:
    """The forward or the backward."""

    call: type
    plan: Callable[..., None]  # plan(draft, mask, call, *results) adds the launches, or raises `Declined`.
    rows: tuple[str, ...]  # the fields that hold a row for each of the mask's, and can be cut into slabs
    parameters: tuple[str, ...]  # those that the kernel reads as packed rows
    strided: tuple[str, ...] = ()  # other tensors, which may have any strides
    # Those of them that broadcast with the mask, and how many of the last dimensions of each do not.
    own_dims: Mapping[str, int] = dataclasses.field(default_factory=dict)
    schema: str = ""  # of the library op's first arguments, which are the call's first fields
    schema_results: int = 0  # how many of the results that op returns


@dataclasses.dataclass(frozen=True)
class FusedOp:
    name: str
    arguments: type
    forward: Direction
    backward: Direction
    gradient_fields: tuple[str, ...] = ("grad",)  # of the backward's call, for the forward's results
    for_backward: Mapping[str, bool] = dataclasses.field(default_factory=dict)  # makes a call give all its results

    @property
    def inputs(self) -> tuple[str, ...]:
        """The fields that may need a gradient."""
        return self.forward.rows + self.forward.parameters + self.forward.strided


def results_by_formula(call: KernelCall, drop: Drop) -> list[torch.Tensor | None]:
    pairs = zip(call.results(), call.formula(drop), strict=False)
    return [None if result is None or value is None else value.to(result.dtype) for result, value in pairs]
