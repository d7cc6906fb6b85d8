"""Makes a checkpoint recompute as its forward ran, even if the backend has been switched meanwhile.

Attention saves other tensors than stock's does. Under the interpreter, stock's dropout also follows another stream.
"""

import contextlib
import dataclasses
from collections.abc import Callable

from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.planned_function import emulating
from gems_dropout.runtime.targets import target

# The backend puts here a way to bring back its present setting, without the blocks opened under the given hooks.
setting_outside: Callable[[torch_private.Hooks | None], Callable[[], contextlib.AbstractContextManager]]
setting_outside = lambda hooks: contextlib.nullcontext  # noqa: E731


class _AsForwardRan:
    def __init__(self, recompute: Callable[..., object]) -> None:
        self._recompute = recompute
        self._setting = setting_outside(torch_private.saved_tensor_hooks())
        # A checkpoint rewinds PyTorch's generators, but not an emulated one.
        self._generators = [dataclasses.replace(each) for each in getattr(target, "emulated", [])[-1:]]

    def __call__(self, *arguments: object) -> object:
        with self._setting(), contextlib.ExitStack() as stack:
            for generator in self._generators:
                stack.enter_context(emulating(dataclasses.replace(generator)))
            return self._recompute(*arguments)


def will_be_served_alike() -> bool:
    """For a call in a checkpoint: whether it is served both in the forward pass and in the recomputation."""
    frame, is_recomputing = torch_private.checkpoint_frame()
    if frame is not None and not is_recomputing and type(frame.recompute_fn) is not _AsForwardRan:
        frame.recompute_fn = _AsForwardRan(frame.recompute_fn)
    return frame is not None and type(frame.recompute_fn) is _AsForwardRan
