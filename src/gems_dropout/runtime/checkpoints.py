"""Tells the saved-tensor hooks of non-reentrant checkpointing from all others."""

from gems_dropout.runtime.private import torch_private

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
