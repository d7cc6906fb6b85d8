"""Argument checks for direct calls of the launchers, in stock's words where stock has them."""

import torch

from gems_dropout.runtime import language
from gems_dropout.runtime.floats import FLOAT_TYPES
from gems_dropout.runtime.targets import target
from gems_dropout.runtime.torch_private import is_plain_tensor
from gems_dropout.tiling.strides import may_overlap


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")


def check_memory(name: str, tensor: torch.Tensor) -> None:
    if language.absence:
        raise RuntimeError(f"the launchers run kernels, but {language.absence}. gems_dropout.functional needs none")
    if not target.serves(tensor):
        raise RuntimeError(
            f"{name} is on {tensor.device}, but the kernels run on {target.device_type} tensors here "
            "(TRITON_INTERPRET=1 selects the CPU)"
        )
    if not is_plain_tensor(tensor):
        raise RuntimeError(f"{name} must be an ordinary strided tensor, not a subclass, sparse, nested or negated one")


def check_input(name: str, tensor: torch.Tensor) -> None:
    check_memory(name, tensor)
    if tensor.dtype not in FLOAT_TYPES:
        raise RuntimeError(f"{name} must be a floating-point tensor of 16, 32 or 64 bits, but got {tensor.dtype}")


def check_writable(input: torch.Tensor) -> None:
    if may_overlap(input.shape, input.stride()):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Clone input first."
        )
    check_inference_write(input)


def check_inference_write(input: torch.Tensor) -> None:
    """Stock raises this too, but only after it has written."""
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Inplace update to inference tensor outside InferenceMode is not allowed. Clone input first."
        )


def broadcasts(mask: torch.Tensor, to: torch.Tensor) -> bool:
    if mask.shape == to.shape:
        return True
    pairs = zip(reversed(mask.shape), reversed(to.shape), strict=False)
    return mask.dim() <= to.dim() and all(size in (1, wanted) for size, wanted in pairs)
