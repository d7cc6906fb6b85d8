"""What autograd holds in place of a dropout's output."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from gems_dropout.recompute.sightings import Sighting, View
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import Hooks
from gems_dropout.tiling.strides import Ints

Remake = Callable[[torch.Tensor], torch.Tensor]  # from the input to the dropout's result, in any layout

_KEPT_INPUT = "a dropout's input, which recompute_outputs() kept to rebuild its output"


@dataclasses.dataclass
class Savings:
    outputs_rebuilt: int = 0
    output_bytes_not_saved: int = 0


savings: dict[str, Savings] = collections.defaultdict(Savings)  # by op


def modified_error(what: str, shape: Ints) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what}, of shape {tuple(shape)}"
    )


def _freed_error(what: str, shape: Ints) -> RuntimeError:
    return RuntimeError(f"backward needs {what}, of shape {tuple(shape)}, but its storage has been freed or resized")


@dataclasses.dataclass(eq=False)
class Recipe:
    """How to make one output again. It owns no activation, so an output that is never saved costs nothing."""

    op: str
    input: Sighting
    output: Sighting
    remake: Remake
    stand_in: Callable[[], "StandIn | None"] = lambda: None

    def rebuild(self, input: torch.Tensor) -> torch.UntypedStorage:
        """The output's memory, with the dtype and layout that it had."""
        dtype, _, shape, strides = self.output.view
        with torch_private.modes_suspended(), torch.no_grad():
            result = self.remake(input)
            if (result.dtype, result.shape, result.stride()) != (dtype, shape, strides):
                result = input.new_empty_strided(shape, strides, dtype=dtype).copy_(result.reshape(shape))
            return result.untyped_storage()

    def gives(self, view: torch.Tensor) -> bool:
        """Whether rebuilding now would give this view of the output."""
        input = self.input.memory()
        with torch_private.modes_suspended():
            return input is not None and torch.equal(
                View.of(view).over(self.rebuild(self.input.view.over(input))), view
            )


class StandIn:
    """What all the saves of one output share: its input, or the output itself once that is no dearer."""

    def __init__(self, recipe: Recipe, input: torch.Tensor, outer: Hooks | None) -> None:
        self.saves = 0
        self.is_in_doubt = False  # The output has been rebuilt from memory that other code could write to.
        self._recipe, self._outer = recipe, outer
        self._input: Any = outer[0](input) if outer else input
        self._output: torch.UntypedStorage | None = None
        self._rebuilt: torch.UntypedStorage | None = None  # for the saves that this backward has yet to read
        self._read_saves: set[int] = set()
        self._is_counted = False

    def settle(self) -> bool:
        """Let go of an input that only we hold while the output lives on. False once nothing is left to decide."""
        output, input = self._recipe.output.memory(), self._recipe.input.storage()
        if output is None or input is None or self._outer or self._output is not None:
            return False
        if not torch_private.has_one_tensor(input) or self._recipe.input.changed:
            return True
        self._input, self._output = None, output
        return False

    def storage(self, save: int) -> torch.UntypedStorage:
        """The output's memory, for the save with this number."""
        input, output = self._recipe.input, self._recipe.output
        if output.changed:
            raise modified_error("a dropout's output", output.view.shape)
        if self._output is not None:
            if self._output.nbytes() < output.nbytes:
                raise _freed_error("a dropout's output", output.view.shape)
            return self._output
        if input.changed:
            raise modified_error(_KEPT_INPUT, input.view.shape)
        storage = self._rebuilt if self._rebuilt is not None else output.memory()
        if storage is None:
            storage = self._rebuild()
        if torch_private.in_backward():
            self._keep_for_other_saves(storage, save)
        return storage

    def _keep_for_other_saves(self, storage: torch.UntypedStorage, save: int) -> None:
        if not torch_private.backward_retains_graph():
            # From here on, memory is what it would be had the output been saved.
            self._input, self._output = None, storage
            return
        if self._rebuilt is None:
            self._rebuilt, self._read_saves = storage, set()
            torch_private.after_backward(self._release)  # This backward may not reach every save.
        self._read_saves.add(save)
        if len(self._read_saves) == self.saves:
            self._release()

    def _release(self) -> None:
        self._rebuilt = None

    def _rebuild(self) -> torch.UntypedStorage:
        recipe = self._recipe
        input = self._outer[1](self._input).detach() if self._outer else self._input
        storage = input.untyped_storage()
        is_original = storage is recipe.input.storage()
        if is_original and recipe.input.memory() is None:
            raise _freed_error(_KEPT_INPUT, input.shape)
        counts = savings[recipe.op]
        counts.outputs_rebuilt += 1
        if not self._is_counted:
            is_free = is_original and not torch_private.has_one_tensor(storage)
            counts.output_bytes_not_saved += max(recipe.output.nbytes - (0 if is_free else storage.nbytes()), 0)
            self._is_counted = True
        self.is_in_doubt |= is_original
        return recipe.rebuild(input)
