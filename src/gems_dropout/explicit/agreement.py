"""Gives all ranks of a mesh the same drawn key, however each was seeded: that of the mesh's first rank.

Every call broadcasts it. Counting on from an earlier key would spare that, but a count is no part of the generator's
state, so a resumed run would get other masks.
"""

from typing import Any

import torch
import torch.distributed as dist

from gems_dropout.explicit.library import Operator
from gems_dropout.rng.keys import random_key
from gems_dropout.runtime.private import torch_private
from gems_dropout.runtime.targets import is_capturing


def _first_ranks(token: torch.Tensor, groups: str, device: torch.device) -> torch.Tensor:
    key = token.to(device, copy=True)
    for name in groups.split():
        dist.broadcast(key, group=torch_private.process_group_named(name), group_src=0)
    return key


AGREED_KEY = Operator(
    "agreed_key(Tensor token, str groups, Device device) -> Tensor",
    _first_ranks,
    lambda token, groups, device: torch.empty(1, dtype=torch.int64, device=device),
)


def draw_agreed_key(mesh: Any, device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    if not torch.compiler.is_compiling() and is_capturing(device):
        raise RuntimeError("ranks cannot agree on a drawn key during graph capture: pass a tensor as key=")
    groups = " ".join([mesh.get_group(dim).group_name for dim in range(mesh.ndim)])
    return AGREED_KEY(random_key(device, generator), groups, device)
