"""`recompute_outputs()`: keep a dropout's input in place of its output, and rebuild the output in backward."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from gems_dropout.runtime import torch_private
from gems_dropout.runtime.torch_private import Hooks, hidden_from_dynamo, version
from gems_dropout.tiling.strides import Ints

# Called as `rebuild(output, input)`, to fill an empty output.
Rebuild = Callable[[torch.Tensor, torch.Tensor], object]


class _View(NamedTuple):
    """A tensor without its memory."""

    dtype: torch.dtype
    offset: int
    shape: Ints
    strides: Ints

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class _Watch:
    """Notices in-place changes to a tensor without keeping its memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._alias = tensor.detach()
        self._alias.data = tensor.new_empty(0)  # This keeps the shared version counter.
        self._version = version(tensor)

    @property
    def changed(self) -> bool:
        return version(self._alias) != self._version


def _modified(what: str, shape: Ints) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what}, of shape {tuple(shape)}"
    )


class _Recipe:
    """How to make one output again. It owns no tensor, so an output that is never saved costs nothing."""

    def __init__(self, output: torch.Tensor, input: torch.Tensor, rebuild: Rebuild) -> None:
        self.rebuild = rebuild
        self.input_view, self.output_view = _View.of(input), _View.of(output)
        self.input_watch, self.output_watch = _Watch(input), _Watch(output)
        self.input_storage = weakref.ref(input.untyped_storage())
        self.output_storage = weakref.ref(output.untyped_storage())
        self.stand_in: Callable[[], _StandIn | None] = lambda: None


class _StandIn:
    """What all the saves of one output share: its input, or the output itself once that is no dearer."""

    def __init__(self, recipe: _Recipe, input: torch.Tensor, outer: Hooks | None) -> None:
        self.recipe = recipe
        self._outer = outer
        self._input: Any = outer[0](input) if outer else input
        self._output: torch.UntypedStorage | None = None

    def settle(self) -> bool:
        """Let go of an input that only we hold while the output lives on. False once nothing is left to decide."""
        output, input = self.recipe.output_storage(), self.recipe.input_storage()
        if output is None or input is None or self._outer or self._output is not None:
            return False
        if not torch_private.has_one_tensor(input) or self.recipe.input_watch.changed:
            return True
        self._input, self._output = None, output
        return False

    def storage(self) -> torch.UntypedStorage:
        recipe = self.recipe
        if recipe.output_watch.changed:
            raise _modified("a dropout's output", recipe.output_view.shape)
        if self._output is not None:
            return self._output
        if recipe.input_watch.changed:
            raise _modified(
                "a dropout's input, which recompute_outputs() kept to rebuild its output", recipe.input_view.shape
            )
        storage = recipe.output_storage()
        if storage is None:
            storage = self._rebuild()
        if torch_private.in_backward() and not torch_private.backward_retains_graph():
            # From here on, memory is what it would be had the output been saved.
            self._input, self._output = None, storage
        return storage

    def _rebuild(self) -> torch.UntypedStorage:
        input = self._outer[1](self._input) if self._outer else self._input
        view = self.recipe.output_view
        with torch_private.modes_suspended():
            output = input.new_empty_strided(view.shape, view.strides)
            self.recipe.rebuild(output, input)
        return output.untyped_storage()


class _Replaced(NamedTuple):
    stand_in: _StandIn
    view: _View


class _Scope:
    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer
        # Keyed by the storage object and not its address, which the next allocation may take.
        self._recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, _Recipe] = weakref.WeakKeyDictionary()
        self._undecided: list[weakref.ref[_StandIn]] = []

    def offer(self, output: torch.Tensor, input: torch.Tensor, rebuild: Rebuild) -> None:
        """Declare that `output`, a new tensor, can be rebuilt from `input`."""
        if input.is_inference() or output.is_inference():
            return
        storage = output.untyped_storage()
        # A slice would keep all of its base alive.
        if input.untyped_storage().nbytes() <= storage.nbytes():
            self._recipes[storage] = _Recipe(output, input, rebuild)

    def settle(self) -> None:
        self._undecided = [ref for ref in self._undecided if (stand_in := ref()) and stand_in.settle()]

    def _stand_in_for(self, tensor: torch.Tensor) -> _StandIn | None:
        recipe = self._recipes.get(tensor.untyped_storage()) if torch_private.is_plain_tensor(tensor) else None
        if recipe is None or recipe.output_watch.changed or recipe.input_watch.changed:
            return None
        stand_in = recipe.stand_in()
        if stand_in is None and (input := recipe.input_storage()) is not None:
            with torch_private.modes_suspended():
                stand_in = _StandIn(recipe, recipe.input_view.over(input), self._outer)
            recipe.stand_in = weakref.ref(stand_in)
            self._undecided.append(weakref.ref(stand_in))
        return stand_in

    @hidden_from_dynamo
    def pack(self, tensor: torch.Tensor) -> Any:
        if self._undecided:
            self.settle()
        if stand_in := self._stand_in_for(tensor):
            return _Replaced(stand_in, _View.of(tensor))
        # Detached, because an op that saves its own output would otherwise keep its graph alive for ever.
        return self._outer[0](tensor) if self._outer else (tensor.detach(), version(tensor))

    @hidden_from_dynamo
    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _Replaced:
            storage = packed.stand_in.storage()
            with torch_private.modes_suspended():
                return packed.view.over(storage)
        if self._outer:
            return self._outer[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:  # Hooks switch off autograd's own check.
            raise _modified(f"a tensor saved at version {saved_version} and now at {version(tensor)}", tensor.shape)
        return tensor


class _Active(threading.local):
    scope: _Scope | None = None


active = _Active()


@contextlib.contextmanager
def recompute_outputs() -> Iterator[None]:
    """Where autograd would save the output of one of our dropouts, keep its input and rebuild it in backward.

    Wrap the forward pass; backward may run later. Like all saved-tensor hooks, it applies to the current thread.
    """
    outer, earlier = torch_private.saved_tensor_hooks(), active.scope
    is_nested = earlier is not None and outer is not None and outer[0] == earlier.pack
    # Checkpointing keeps no activations, and counts on seeing the same saves twice.
    if is_nested or torch_private.in_checkpoint() or not torch_private.CAN_INSPECT_CALLS:
        yield
        return
    scope = active.scope = _Scope(outer)
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.pack, scope.unpack):
            yield
    finally:
        active.scope = earlier
        scope.settle()
