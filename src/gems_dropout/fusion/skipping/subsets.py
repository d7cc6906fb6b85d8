"""Takes the kept samples out of a batch, and gives their gradient back to it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gems_dropout.fusion.patterns.drop_path import joined
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.private.torch_private import applier
from gems_dropout.tiling.strides import cdiv, memory_order

MAX_SIZES = 32  # for one batch size. Libraries plan their kernels anew for each.
LEAST_SIZE = 2  # A dimension of size 1 changes how PyTorch reshapes and broadcasts.
MAX_UNPINNED_BYTES = 2**16  # Up to here the driver copies without waiting for the GPU.


class Subset(NamedTuple):
    """Its places beyond the kept samples repeat the first, and get no gradient."""

    slots: Tensor  # for each sample its place, or -1
    samples: Tensor  # for each place its sample, or -1 for a repeat
    taken: Tensor  # the same, with the sample that is repeated

    @classmethod
    def of(cls, is_kept: np.ndarray, device: torch.device) -> "Subset":
        (kept,), batch = is_kept.nonzero(), len(is_kept)
        count, step = len(kept), cdiv(batch, MAX_SIZES)
        size = min(max(cdiv(count, step) * step, LEAST_SIZE), batch)
        table = np.full(batch + 2 * size, -1, np.int32)
        table[kept], table[batch + size :] = np.arange(count), kept[0] if count else 0
        table[batch : batch + count] = table[batch + size : batch + size + count] = kept
        on_host = torch.from_numpy(table)
        on_host = on_host.pin_memory() if device.type == "cuda" and table.nbytes > MAX_UNPINNED_BYTES else on_host
        return cls(*on_host.to(device, non_blocking=True).split_with_sizes((batch, size, size)))

    def of_tensor(self, tensor: Tensor) -> Tensor:
        """With its dimensions in the same order in memory."""
        if tensor.is_contiguous():
            return tensor.index_select(0, self.taken)
        order = memory_order(tensor.stride())
        return tensor.permute(order).index_select(order.index(0), self.taken).movedim([*range(len(order))], order)

    def split(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The whole and its part."""
        return _split(residual, self)

    def spread(self, part: Tensor) -> Tensor:
        """With zeros for the samples that are dropped."""
        return torch.cat([part, torch.zeros_like(part[:1])])[self.slots]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, subset: Subset) -> tuple[Tensor, Tensor]:
        ctx.subset = subset
        return residual.view_as(residual), subset.of_tensor(residual)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        (whole, part), subset = grads, ctx.subset
        unscaled = {"scale": None, "recipe": "unscaled", "is_residual_first": True, "inplace": False}
        grad = joined(0.0, input=part, residual=whole, slots=subset.slots, samples=subset.samples, **unscaled)
        return whole + subset.spread(part) if isinstance(grad, Declined) else grad, None


_split = applier(_Split)
