"""`gems_dropout::keep_mask`, on which the plain formulas of the other ops rest.

In every op, `strides` and `start` place the elements in the portable stream: see `PortablePattern`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.portable_dropout import plan_keep_mask
from gems_dropout.rng.portable import PortablePattern, plain_keep
from gems_dropout.runtime.planned import launcher
from gems_dropout.tiling.strides import unshared

_launch = launcher("keep_mask", plan_keep_mask)


def _fake(key: torch.Tensor, shape: Sequence[int], *_: Any) -> torch.Tensor:
    return key.new_empty(shape, dtype=torch.bool)


def _run(key: torch.Tensor, shape: Sequence[int], p: float, strides: Sequence[int], start: int) -> torch.Tensor:
    if p == 1 or 0 in shape:
        return _fake(key, shape).zero_()
    if (mask := _launch(None, key, tuple(shape), p, tuple(strides), start)) is not None:
        return mask
    mask = _fake(key, shape)
    for slab, first in slabs(mask, strides, start):
        mask[slab] = plain_keep(mask[slab].shape, PortablePattern(tuple(strides), first), p, key)
    return mask


KEEP_MASK = Operator(
    "keep_mask(Tensor key, SymInt[] shape, float p, SymInt[] strides, SymInt start) -> Tensor", _run, _fake
)


@torch.library.register_vmap(KEEP_MASK.op)
def _mask_for_each_key(info: Any, dims: tuple, keys: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, int]:
    masks = [KEEP_MASK.op(key, *rest) for key in keys.unbind(dims[0])]
    return torch.stack(masks) if masks else _fake(keys, (0, *rest[0])), 0


def keep_for(tensor: torch.Tensor, key: torch.Tensor, p: float, strides: Sequence[int], start: int) -> torch.Tensor:
    """The mask of `tensor`, with size 1 along shared dimensions."""
    return KEEP_MASK(key, unshared(tensor.shape, strides), p, strides, start)


def either(keep: torch.Tensor, kept: float, dropped: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(keep, torch.full((), kept, dtype=dtype, device=keep.device), dropped)
