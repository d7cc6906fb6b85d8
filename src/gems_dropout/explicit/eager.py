"""Eager calls on the target, which skip the dispatcher and are replayed from plans, backward included."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from gems_dropout.explicit.call_checks import check_call, check_not_checkpointed
from gems_dropout.rng import philox
from gems_dropout.rng.keys import MAX_ELEMENTS_TO_DRAW_FOR, RANDINT_ADVANCE, KeySource, ToBeDrawn, random_key
from gems_dropout.runtime import reasons
from gems_dropout.runtime.declining import NOT_PLAIN, Declined
from gems_dropout.runtime.plan import Draft, Plan
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.loaded_plan import draft_for
from gems_dropout.runtime.replayers.native import loading
from gems_dropout.runtime.replayers.planned_function import PlannedFunction
from gems_dropout.runtime.targets import awaited_item, target

_matches_randint: dict[torch.device, bool] = {}


def _kernels_draw_as_randint(device: torch.device) -> bool:
    """Whether this PyTorch's `randint` gives the key that a kernel draws."""
    seed, offset = 2**62 + 5, 2**34 + 4
    generator = torch.Generator(device).manual_seed(seed).set_offset(offset)
    with torch_private.modes_suspended():
        theirs = awaited_item(random_key(device, generator))
        high, low, _, _ = philox.plain_blocks(*torch.tensor([seed, offset // 4], device="cpu").split(1))[0].tolist()
        return (theirs, generator.get_offset()) == ((high << 32 | low) - 2**63, offset + RANDINT_ADVANCE)


def _how_to_draw(draft: Draft, elements: int) -> ToBeDrawn:
    # Only the native replayer reserves atomically, and during capture.
    if loading.module is None or elements > MAX_ELEMENTS_TO_DRAW_FOR:
        return ToBeDrawn(in_kernel=False)
    if target.has_stock and not draft.is_captured and draft.device not in _matches_randint:
        _matches_randint[draft.device] = _kernels_draw_as_randint(draft.device)
    is_known = _matches_randint.get(draft.device, False)
    draft.is_lasting = is_known or not draft.is_captured
    return ToBeDrawn(in_kernel=is_known)


class EagerFunction:
    """Calling it gives the results, or `Declined` if the library op has to.

    `struct` is the class of its `Arguments`, of which the `tensors` may be tensors.
    `plan(draft, struct of specs, key, p)` gets None as its key if nothing is dropped.
    """

    def __init__(
        self, name: str, struct: type, plan: Callable[..., Plan], *, tensors: Collection[str], writes: bool = False
    ) -> None:
        self._struct, self._plan, self._tensors = struct, plan, tensors
        self._planned = PlannedFunction(name, self._decide, writes=writes)

    def __call__(self, key: object, generator: object, p: float, training: bool, arguments: Iterable[object]) -> Any:
        if key is None:
            return self._planned(generator, *arguments, False, p, training)
        return self._planned(key, *arguments, True, p, training) if generator is None else NOT_PLAIN

    def _decide(self, source: object, *rest: object) -> Plan:
        *fields, is_key, p, training = rest
        arguments = self._struct(*fields)
        check_call(arguments.input, p, source if is_key else None, None if is_key else source)
        settings = [training, *[each for name, each in vars(arguments).items() if name not in self._tensors]]
        has_tensor_setting = any(isinstance(each, torch.Tensor) for each in settings)  # No signature holds its value.
        if has_tensor_setting or not (target.serves(arguments.input) and torch_private.is_plain_thread()):
            raise Declined(reasons.NOT_PLAIN)
        arguments.check()
        if not (arguments.input.numel() and arguments.has_kernel_shapes()):
            raise Declined("its input is empty, or an operand broadcasts")
        draft, (described_source, *specs, _, p, _) = draft_for(source, *rest)
        key: KeySource | None = described_source
        if not training or p == 0:
            key = None
        elif not is_key:
            if source is not None:
                check_not_checkpointed()
            key = _how_to_draw(draft, arguments.input.numel())
        return self._plan(draft, self._struct(*specs), key, float(p))  # type: ignore[arg-type]
