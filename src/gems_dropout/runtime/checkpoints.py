"""Tells the saved-tensor hooks of non-reentrant checkpointing from all others, and keeps notes on a checkpoint."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gems_dropout.runtime.private import torch_private

Note = TypeVar("Note", bound=Callable[[], contextlib.AbstractContextManager])

# The only hooks that these modules define are those of a checkpoint and of its recomputation. Megatron's own
# checkpoint is reentrant, and sets none.
_MODULES = frozenset(
    {
        "torch.utils.checkpoint",
        "deepspeed.runtime.activation_checkpointing.checkpointing",
        "transformer_engine.pytorch.distributed",
    }
)
_CLASSES = frozenset({"_checkpoint_hook", "_recomputation_hook"})  # in copies of PyTorch's module


def in_checkpoint() -> bool:
    """Whether saved tensors go to a checkpoint, which matches them with its recomputation's by position."""
    hooks = torch_private.saved_tensor_hooks()
    if hooks is None:
        return False
    function = getattr(hooks[1], "__func__", hooks[1])
    if not hasattr(function, "__code__"):
        return False
    return function.__module__ in _MODULES or function.__qualname__.partition(".")[0] in _CLASSES


def copy_to_save(tensor: torch.Tensor) -> torch.Tensor:
    """A checkpoint's forward throws away what is saved, so there a tensor that is laid out as its copy will do."""
    frame, is_recomputing = torch_private.checkpoint_frame()
    is_thrown_away = frame is not None and not is_recomputing
    return tensor if is_thrown_away and tensor.is_contiguous() and not tensor.storage_offset() else tensor.clone()


def _within(note: Callable[[], contextlib.AbstractContextManager], recompute: Callable[..., object]) -> Any:
    def recompute_within(*arguments: object) -> object:
        with note():
            return recompute(*arguments)

    return recompute_within


def checkpoints_note(kind: Callable[[], Note]) -> tuple[Note | None, bool]:
    """That of the innermost of PyTorch's own checkpoints, and whether this is its recomputation.

    The forward pass makes the note when it first asks, and each recomputation runs within `note()`.
    """
    frame, is_recomputing = torch_private.checkpoint_frame()
    if frame is None:
        return None, False
    notes = vars(frame).setdefault("gems_dropout_notes", {})
    if kind not in notes and not is_recomputing:
        notes[kind] = kind()
        frame.recompute_fn = _within(notes[kind], frame.recompute_fn)
    return notes.get(kind), is_recomputing
