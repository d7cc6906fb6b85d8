"""Cuts a tensor into slabs, so that plain tensor operations need bounded extra memory."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

CPU_SLAB = 2**18  # Philox's temporaries then stay in cache.
ACCELERATOR_SLAB = 2**24

Slab = tuple[slice, ...]


def slabs(
    shape: Sequence[int], device: torch.device, strides: Sequence[int], start: int, *, whole_rows: bool = False
) -> Iterator[tuple[Slab, int]]:
    """Each slab's index into a tensor, and the mask position of its first element."""
    limit = CPU_SLAB if device.type == "cpu" else ACCELERATOR_SLAB
    last_cut = len(shape) - (2 if whole_rows else 1)
    if math.prod(shape) <= limit or last_cut < 0:
        yield (), start
        return
    cut = next((dim for dim in range(last_cut) if math.prod(shape[dim + 1 :]) <= limit), last_cut)
    step = max(limit // math.prod(shape[cut + 1 :]), 1)
    for *outer, first in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        slab = (*(slice(index, index + 1) for index in outer), slice(first, first + step))
        yield slab, start + sum(each.start * stride for each, stride in zip(slab, strides, strict=False))
