"""`gems_dropout::keep_mask`, on which the plain formulas of the other ops rest.

In every op, `strides` and `start` place the elements in the portable stream: see `PortablePattern`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.explicit.slabs import slabs
from gems_dropout.ops.common.elementwise import write_mask
from gems_dropout.ops.common.rowwise import empty_rows
from gems_dropout.rng.portable_stream import PortablePattern, plain_keep, portable_mask
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.plan import Draft, Ints, Plan, TensorSpec
from gems_dropout.runtime.replayers.planned_function import from_planner
from gems_dropout.tiling.strides import unshared


def _plan(draft: Draft, key: TensorSpec, shape: Ints, p: float, strides: Ints, start: int) -> Plan:
    mask = portable_mask(draft, PortablePattern(strides, start), p, key)
    return draft.finish(write_mask(draft, mask, empty_rows(draft, torch.bool, shape)))


_launch = from_planner("keep_mask", _plan)


def _fake(key: torch.Tensor, shape: Sequence[int], *_: object) -> torch.Tensor:
    return key.new_empty(shape, dtype=torch.bool)


def _run(key: torch.Tensor, shape: Sequence[int], p: float, strides: Sequence[int], start: int) -> torch.Tensor:
    if p == 1 or 0 in shape:
        return _fake(key, shape).zero_()
    if type(mask := _launch(None, key, tuple(shape), p, tuple(strides), start)) is not Declined:
        return mask
    mask = _fake(key, shape)
    for slab, first in slabs(shape, key.device, strides, start):
        mask[slab] = plain_keep(mask[slab].shape, PortablePattern(tuple(strides), first), p, key)
    return mask


KEEP_MASK = Operator(
    "keep_mask(Tensor key, SymInt[] shape, float p, SymInt[] strides, SymInt start) -> Tensor", _run, _fake
)


@torch.library.register_vmap(KEEP_MASK.op)
def _mask_for_each_key(
    info: object, dims: tuple, keys: torch.Tensor, shape: Sequence[int], *rest: object
) -> tuple[torch.Tensor, int]:
    masks = [KEEP_MASK.op(key, shape, *rest) for key in keys.unbind(dims[0])]
    return torch.stack(masks) if masks else _fake(keys, (0, *shape)), 0


class KeyedMask(NamedTuple):
    """A mask as the ops' schemas give it. Without a key nothing is dropped."""

    key: torch.Tensor | None
    p: float
    strides: Sequence[int]
    start: int

    def keep(self, shape: Sequence[int]) -> torch.Tensor:
        """With size 1 along shared dimensions."""
        return KEEP_MASK(self.key, unshared(shape, self.strides), self.p, self.strides, self.start)
