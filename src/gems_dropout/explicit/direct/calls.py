"""What the direct calls share: where the key comes from, and which calls are left to the ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.rng.keys import kernels_draw_as_randint, random_key
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.generator import generator_lock
from gems_dropout.runtime.native import loading
from gems_dropout.runtime.plan import Declined, Plan, TensorSpec
from gems_dropout.runtime.planned import Planned
from gems_dropout.runtime.prepared import Prepared, draft_for
from gems_dropout.runtime.targets import target

NOT_DROPPING = object()  # in place of a key


class _NeedsKey(NamedTuple):
    """The kernel cannot draw this call's key. The Python replayer gets its plan at once, to save a lookup."""

    prepared: Prepared | None = None


class Direct:
    """Called as `(key, generator, input, p, training, *fields)`, it gives the result, or None if the op has to.

    `call(*fields)` has the methods `fits(input)`, which raises for bad arguments, and `plan(draft, input, key, p)`.
    Its first `tensors` fields may be tensors.
    """

    def __init__(self, name: str, call: Callable[..., Any], *, tensors: int = 0, writes: bool = False) -> None:
        self._call, self._tensors = call, tensors
        self._planned = Planned(f"gems_dropout::{name}", self._decide, writes=writes)

    def __call__(self, key: Any, generator: Any, input: Any, *rest: Any) -> Any:
        if key is not None:
            return self._planned(key, input, True, *rest) if generator is None else None
        result = self._planned(generator, input, False, *rest)
        if type(result) is not _NeedsKey:
            return result
        with generator_lock:
            key = random_key(input.device, generator)
        if result.prepared is None:
            return self._planned(key, input, True, *rest)
        return self._planned.run_in_python(result.prepared, (key, input, True, *rest))

    def _decide(self, source: Any, input: Any, has_key: bool, p: Any, training: Any, *fields: Any) -> Plan | Declined:
        key, generator = (source, None) if has_key else (None, source)
        arguments.check_call(input, p, key, generator)
        # A tensor's value is no part of a signature.
        if any(isinstance(each, torch.Tensor) for each in (training, *fields[self._tensors :])):
            return Declined()
        is_plain = target.serves(input) and input.numel() and torch_private.is_plain_thread()
        if not (is_plain and self._call(*fields).fits(input)):
            return Declined()
        draft, key, described, _, _, _, *described_fields = draft_for(source, input, has_key, p, training, *fields)
        if not training or p == 0:
            key = NOT_DROPPING
        elif not has_key:
            if generator is not None:
                arguments.check_not_checkpointed()
            if loading.module is None:  # Only the native replayer reserves atomically, and during capture.
                key = TensorSpec(slot=0, dtype=torch.int64, shape=(1,), strides=(1,))
                plan = self._call(*described_fields).plan(draft, described, key, float(p))
                return Declined(_NeedsKey(Prepared(plan, input.device)))
            if not kernels_draw_as_randint(input.device, may_ask=not draft.is_captured):
                return Declined(_NeedsKey(), is_lasting=not draft.is_captured)
        return self._call(*described_fields).plan(draft, described, key, float(p))
