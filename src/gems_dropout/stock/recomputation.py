"""Makes a checkpoint recompute as its forward ran, even if the backend has been switched meanwhile.

Attention saves other tensors than stock's does. Under the interpreter, stock's dropout also follows another stream.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

from gems_dropout.runtime.checkpoints import checkpoints_note
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.replayers.planned_function import emulating
from gems_dropout.runtime.targets import target

# The backend puts here a way to bring back its present setting, without the blocks opened under the given hooks.
setting_outside: Callable[[torch_private.Hooks | None], Callable[[], contextlib.AbstractContextManager]]
setting_outside = lambda hooks: contextlib.nullcontext  # noqa: E731


class _AsForwardRan:
    def __init__(self) -> None:
        self._setting = setting_outside(torch_private.saved_tensor_hooks())
        # A checkpoint rewinds PyTorch's generators, but not an emulated one.
        self._generators = [dataclasses.replace(each) for each in getattr(target, "emulated", [])[-1:]]

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._setting(), contextlib.ExitStack() as stack:
            for generator in self._generators:
                stack.enter_context(emulating(dataclasses.replace(generator)))
            yield


def will_be_served_alike() -> bool:
    """For a call in a checkpoint: whether it is served both in the forward pass and in the recomputation."""
    return checkpoints_note(_AsForwardRan)[0] is not None
