"""The saved-tensor hooks of one `recompute_outputs()` block."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gems_dropout.recompute import casts
from gems_dropout.recompute.sightings import Sighting, View
from gems_dropout.recompute.stand_ins import Rebuild, Recipe, StandIn, modified_error
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.checkpoints import in_checkpoint
from gems_dropout.runtime.plan import Draw, Plan
from gems_dropout.runtime.planned import redraw
from gems_dropout.runtime.torch_private import PLAIN_CLASSES, Hooks, hidden_from_dynamo, version


class _Replaced(NamedTuple):
    stand_in: StandIn
    view: View
    number: int


class Scope:
    def __init__(self, outer: Hooks | None) -> None:
        self._outer = outer
        # Keyed by the storage object and not its address, which the next allocation may take.
        self._recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, Recipe] = weakref.WeakKeyDictionary()
        self._follows_casts = False
        self._saves = 0
        # By the save at which to look again. Each wait is twice the last, so a long loop stays linear.
        self._undecided: dict[int, list[tuple[weakref.ref[StandIn], int]]] = {}

    def offer(self, op: str, output: torch.Tensor, input: torch.Tensor, rebuild: Rebuild) -> None:
        """Declare that `output`, a new tensor, can be rebuilt from `input`."""
        if input.is_inference() or output.is_inference():
            return
        storage = output.untyped_storage()
        # A slice would keep all of its base alive.
        if input.untyped_storage().nbytes() <= storage.nbytes():
            recipe = self._recipes[storage] = Recipe(op, Sighting(input), Sighting(output), rebuild)
            self._follows_casts |= casts.mark(output, input, recipe)

    def settle(self) -> None:
        while self._undecided:
            for reference, _ in self._undecided.popitem()[1]:
                if stand_in := reference():
                    stand_in.settle()

    def _look_again(self, reference: weakref.ref[StandIn], wait: int) -> None:
        self._undecided.setdefault(self._saves + wait, []).append((reference, wait))

    def _recipe_for(self, tensor: torch.Tensor) -> Recipe | None:
        if type(tensor) not in PLAIN_CLASSES or not torch_private.has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        recipe = self._recipes.get(storage)
        if recipe is None and self._follows_casts and (recipe := casts.recipe_for_cast(tensor)):
            self._recipes[storage] = recipe
        return recipe

    def _stand_in_for(self, tensor: torch.Tensor, recipe: Recipe) -> StandIn | None:
        input = recipe.input.memory()
        if recipe.output.changed or recipe.input.changed or not torch_private.is_plain_tensor(tensor):
            return None
        stand_in = recipe.stand_in()
        if stand_in is None and input is not None:
            with torch_private.modes_suspended():
                stand_in = StandIn(recipe, recipe.input.view.over(input), self._outer)
            recipe.stand_in = weakref.ref(stand_in)
            self._look_again(weakref.ref(stand_in), wait=1)
        return stand_in

    @hidden_from_dynamo
    def pack(self, tensor: torch.Tensor) -> Any:
        self._saves += 1
        for reference, wait in self._undecided.pop(self._saves, ()):
            if (stand_in := reference()) and stand_in.settle():
                self._look_again(reference, 2 * wait)
        if (recipe := self._recipe_for(tensor)) and (stand_in := self._stand_in_for(tensor, recipe)):
            stand_in.saves += 1
            return _Replaced(stand_in, View.of(tensor), stand_in.saves)
        # Detached, because an op that saves its own output would otherwise keep its graph alive for ever.
        return self._outer[0](tensor) if self._outer else (tensor.detach(), version(tensor))

    @hidden_from_dynamo
    def unpack(self, packed: Any) -> torch.Tensor:
        if type(packed) is _Replaced:
            storage = packed.stand_in.storage(packed.number)
            with torch_private.modes_suspended():
                return packed.view.over(storage)
        if self._outer:
            return self._outer[1](packed)
        tensor, saved_version = packed
        if version(tensor) != saved_version:  # Hooks switch off autograd's own check.
            raise modified_error(f"a tensor saved at version {saved_version}, now at {version(tensor)}", tensor.shape)
        return tensor


def current_scope() -> Scope | None:
    """The block whose hooks would get a tensor that was saved now."""
    hooks = torch_private.saved_tensor_hooks()
    owner = hooks and getattr(hooks[1], "__self__", None)
    return owner if type(owner) is Scope else None


def offering(plan: Plan, op: str) -> Plan:
    """The plan, made to offer each output to the current block if there is one."""
    rebuild, output = plan.rebuild, plan.results[0]
    if rebuild is None or output is None or current_scope() is None:
        return plan

    def offer(draw: Draw, slots: Sequence[torch.Tensor]) -> None:
        scope, held = current_scope(), [slots[each.slot] for each in rebuild.held]
        assert scope
        scope.offer(op, slots[output.slot], slots[rebuild.input.slot], lambda x: redraw(rebuild.plan, draw, x, *held))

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
    try:
        with torch.autograd.graph.saved_tensors_hooks(scope.pack, scope.unpack):
            yield
    finally:
        scope.settle()
