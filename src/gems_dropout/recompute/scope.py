"""The saved-tensor hooks of one `recompute_outputs()` block."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gems_dropout.recompute import casts
from gems_dropout.recompute.fingerprints import Auditor, Fingerprint
from gems_dropout.recompute.sightings import Sighting, View
from gems_dropout.recompute.stand_ins import Recipe, Remake, StandIn, modified_error
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.plan import Draw, Plan, TensorSpec
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.private.torch_private import PLAIN_CLASSES, Hooks, hidden_from_dynamo, version
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import from_planner
from gems_dropout.runtime.targets import is_capturing

MAX_CAST_SIZES = 16
MAX_SAVES_UNDER_HOOKS = 4  # of one output, each of which costs a rebuild


class _Replaced(NamedTuple):
    stand_in: StandIn
    view: View
    number: int
    fingerprint: Fingerprint


class Scope:
    """`native/saves.h` reads `recipes` and `cast_sizes`, and calls `pack` only for a tensor that either may know."""

    def __init__(self, outer: Hooks | None) -> None:
        self._outer, self._auditor = outer, Auditor()
        # By the storage's identity and not its memory's address, which the next allocation may take.
        self.recipes: dict[int, Recipe] = {}
        self.cast_sizes: dict[int, None] = {}  # of the latest outputs whose casts are followed, in elements
        self._time = 0  # counts offers, and saves of offered tensors
        # By the time at which to look again. Each wait is twice the last, so a long loop stays linear.
        self._undecided: dict[int, list[tuple[weakref.ref[StandIn], int]]] = {}

    def hooks(self) -> Hooks:
        native = loading.module
        if native is None or self._outer:
            return self.pack, self.unpack
        return types.MethodType(native.pack, self), types.MethodType(native.unpack, self)

    def offer(self, op: str, output: torch.Tensor, input: torch.Tensor, rebuild: Remake) -> None:
        """Declare that `output`, a new tensor, can be rebuilt from `input`."""
        self._tick()
        storage = output.untyped_storage()
        # A slice would keep all of its base alive.
        if input.is_inference() or output.is_inference() or input.untyped_storage().nbytes() > storage.nbytes():
            return
        if is_capturing(output.device):
            return  # No host would see a replay's fingerprints.
        key = torch_private.storage_id(storage)
        recipe = self.recipes[key] = Recipe(op, Sighting(input), Sighting(output, self._forgetter(key)), rebuild)
        if casts.mark(output, input, recipe):
            self.cast_sizes.pop(output.numel(), None)
            self.cast_sizes[output.numel()] = None
            if len(self.cast_sizes) > MAX_CAST_SIZES:
                del self.cast_sizes[next(iter(self.cast_sizes))]

    def settle(self) -> None:
        while self._undecided:
            for reference, _ in self._undecided.popitem()[1]:
                if stand_in := reference():
                    stand_in.settle()

    def _forgetter(self, key: int) -> Callable[..., object]:
        return functools.partial(self.recipes.pop, key)  # It is called with the dead reference, as the default.

    def _look_again(self, reference: weakref.ref[StandIn], wait: int) -> None:
        self._undecided.setdefault(self._time + wait, []).append((reference, wait))

    def _tick(self) -> None:
        self._time += 1
        for reference, wait in self._undecided.pop(self._time, ()):
            if (stand_in := reference()) and stand_in.settle():
                self._look_again(reference, 2 * wait)

    def _recipe_for(self, tensor: torch.Tensor) -> Recipe | None:
        if type(tensor) not in PLAIN_CLASSES or not torch_private.has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        key = torch_private.storage_id(storage)
        if key not in self.recipes and self.cast_sizes and storage.nbytes() // tensor.element_size() in self.cast_sizes:
            recipe = casts.recipe_for_cast(tensor, self._forgetter(key))
            return recipe and self.recipes.setdefault(key, recipe)
        return self.recipes.get(key)

    def _stand_in_for(self, tensor: torch.Tensor, recipe: Recipe) -> StandIn | None:
        self._tick()
        input = recipe.input.memory()
        if recipe.output.changed or recipe.input.changed or not torch_private.is_plain_tensor(tensor):
            return None
        stand_in = recipe.stand_in()
        if tensor.dtype not in FLOAT_TYPES or not tensor.numel():
            return None
        # Outer hooks may give back another input, even a rounded one, so for them the comparison cannot wait.
        if self._outer and ((stand_in and stand_in.saves >= MAX_SAVES_UNDER_HOOKS) or not recipe.gives(tensor)):
            return None
        if stand_in is None and input is not None:
            with torch_private.modes_suspended():
                stand_in = StandIn(recipe, recipe.input.view.over(input), self._outer)
            recipe.stand_in = weakref.ref(stand_in)
            self._look_again(weakref.ref(stand_in), wait=1)
        return stand_in

    @hidden_from_dynamo
    def pack(self, tensor: torch.Tensor) -> object:
        if (recipe := self._recipe_for(tensor)) and (stand_in := self._stand_in_for(tensor, recipe)):
            stand_in.saves += 1
            return _Replaced(stand_in, View.of(tensor), stand_in.saves, self._auditor.fingerprint(tensor))
        # Detached, because an op that saves its own output would otherwise keep its graph alive for ever.
        return self._outer[0](tensor) if self._outer else (tensor.detach(), version(tensor))

    @hidden_from_dynamo
    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _Replaced:
            storage = packed.stand_in.storage(packed.number)
            with torch_private.modes_suspended():
                tensor = packed.view.over(storage)
                if packed.stand_in.is_in_doubt:
                    self._auditor.compare(tensor, packed.fingerprint)
                return tensor
        if self._outer:
            return self._outer[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:  # Hooks switch off autograd's own check.
            raise modified_error(f"a tensor saved at version {saved_version}, now at {version(tensor)}", tensor.shape)
        return tensor


open_scopes: list[Scope] = []  # of all threads; cheaper to look at than the hooks


def current_scope() -> Scope | None:
    """The block whose hooks would get a tensor that was saved now."""
    hooks = torch_private.saved_tensor_hooks() if open_scopes else None
    owner = hooks and getattr(hooks[1], "__self__", None)
    return owner if type(owner) is Scope else None


def offering(plan: Plan, op: str) -> Plan:
    """The plan, made to offer each output to the current block if there is one."""
    rebuild, output = plan.rebuild, plan.results[0]
    if rebuild is None or not isinstance(output, TensorSpec) or current_scope() is None:
        return plan
    run = from_planner("rebuild", rebuild.plan)

    def offer(draw: Draw, slots: Sequence[torch.Tensor]) -> None:
        scope, held = current_scope(), [slots[each.slot] for each in rebuild.held]
        assert scope

        def remake(input: torch.Tensor) -> torch.Tensor:
            result = run(draw, input, *held)
            return rebuild.formula(draw, input, *held) if type(result) is Declined else result

        scope.offer(op, slots[output.slot], slots[rebuild.input.slot], remake)

    return plan._replace(observer=offer)


@contextlib.contextmanager
def recompute_outputs() -> Iterator[None]:
    """Where autograd would save the output of one of our dropouts, keep its input and rebuild it in backward.

    Wrap the forward pass; backward may run later. Like all saved-tensor hooks, it applies to the current thread.
    """
    # Checkpointing keeps no activations, and counts on seeing the same saves twice.
    if current_scope() or in_checkpoint() or not torch_private.CAN_INSPECT_CALLS:
        yield
        return
    scope = Scope(torch_private.saved_tensor_hooks())
    open_scopes.append(scope)
    try:
        with torch.autograd.graph.saved_tensors_hooks(*scope.hooks()):
            yield
    finally:
        open_scopes.remove(scope)
        scope.settle()
