"""What the direct calls share: where the key comes from, and which calls are left to the ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gems_dropout.explicit import arguments
from gems_dropout.rng.keys import (
    KEY,
    MAX_ELEMENTS_TO_DRAW_FOR,
    TO_BE_DRAWN,
    OwnKey,
    kernels_draw_as_randint,
    random_key,
)
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.generator import generator_lock
from gems_dropout.runtime.native import loading
from gems_dropout.runtime.plan import Declined, Plan
from gems_dropout.runtime.planned import Planned
from gems_dropout.runtime.prepared import Prepared, draft_for
from gems_dropout.runtime.targets import target

_NO_KEY, _CALLERS_KEY, _OWN_KEY = range(3)  # what comes first in a call; without a key, the generator


class _NeedsKey(NamedTuple):
    """The kernel will not draw this call's key. The Python replayer gets its plan at once, to save a lookup."""

    prepared: Prepared | None = None


class Direct:
    """Called as `(key, generator, input, p, training, *fields)`, it gives the result, or None if the op has to.

    `call(*fields)` has the methods `fits(input)`, which raises for bad arguments, and `plan(draft, input, key, p)`.
    That key is None if nothing is dropped. The first `tensors` fields may be tensors.
    """

    def __init__(self, name: str, call: Callable[..., Any], *, tensors: int = 0, writes: bool = False) -> None:
        self._call, self._tensors = call, tensors
        self._planned = Planned(f"gems_dropout::{name}", self._decide, writes=writes)

    def __call__(self, key: Any, generator: Any, input: Any, *rest: Any) -> Any:
        if key is not None:
            return self._planned(key, input, _CALLERS_KEY, *rest) if generator is None else None
        result = self._planned(generator, input, _NO_KEY, *rest)
        if type(result) is not _NeedsKey:
            return result
        with generator_lock:
            key = random_key(input.device, generator)
        if result.prepared is None:
            return self._planned(key, input, _OWN_KEY, *rest)
        return self._planned.run_in_python(result.prepared, (key, input, _OWN_KEY, *rest))

    def _decide(self, source: Any, input: Any, source_is: int, p: Any, training: Any, *fields: Any) -> Plan | Declined:
        key, generator = (None, source) if source_is == _NO_KEY else (source, None)
        arguments.check_call(input, p, key, generator)
        # A tensor's value is no part of a signature.
        if any(isinstance(each, torch.Tensor) for each in (training, *fields[self._tensors :])):
            return Declined()
        is_plain = target.serves(input) and input.numel() and torch_private.is_plain_thread()
        if not (is_plain and self._call(*fields).fits(input)):
            return Declined()
        draft, key, described, _, _, _, *described_fields = draft_for(source, input, source_is, p, training, *fields)
        if not training or p == 0:
            key = None
        elif source_is == _OWN_KEY:
            key = OwnKey(key)
        elif source_is == _NO_KEY:
            if generator is not None:
                arguments.check_not_checkpointed()
            if loading.module is None:  # Only the native replayer reserves atomically, and during capture.
                plan = self._call(*described_fields).plan(draft, described, OwnKey(KEY), float(p))
                return Declined(_NeedsKey(Prepared(plan, input.device)))
            if input.numel() > MAX_ELEMENTS_TO_DRAW_FOR:
                return Declined(_NeedsKey())
            if not kernels_draw_as_randint(input.device, may_ask=not draft.is_captured):
                return Declined(_NeedsKey(), is_lasting=not draft.is_captured)
            key = TO_BE_DRAWN
        return self._call(*described_fields).plan(draft, described, key, float(p))
