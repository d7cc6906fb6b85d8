"""Gives all ranks of a mesh the same drawn key, however each was seeded.

Each rank draws a token from its own generator, as any random op would. The first call after seeding broadcasts
the first rank's token, and later keys count up from it. A token seen before means that the generator was rewound,
as checkpointing does, and gets the key that it got then.
"""

import collections
from typing import Any

import torch
import torch.distributed as dist

from gems_dropout.explicit.keys import key_tensor
from gems_dropout.explicit.library import Operator
from gems_dropout.rng.keys import random_key
from gems_dropout.runtime import torch_private
from gems_dropout.runtime.targets import is_capturing

REMEMBERED_KEYS = 2**16
REMEMBERED_SEQUENCES = 64


class _Sequence:
    def __init__(self) -> None:
        self._seeding: object = None
        self._next_key = 0
        self._issued: collections.OrderedDict[int, tuple[object, int]] = collections.OrderedDict()

    def key_for(self, token: int, seeding: object, groups: str, device: torch.device) -> int:
        issued_under, key = self._issued.get(token, (None, None))
        if key is not None and (issued_under == seeding or torch_private.in_backward()):
            return key
        if torch_private.in_backward() and torch.is_grad_enabled():
            raise RuntimeError("the key that this recomputed DTensor dropout drew is no longer known: pass key=")
        if seeding != self._seeding:
            self._seeding, self._next_key = seeding, _first_ranks(token, groups, device)
        key, self._next_key = self._next_key, self._next_key + 1
        self._issued[token] = seeding, key
        self._issued.move_to_end(token)
        if len(self._issued) > REMEMBERED_KEYS:
            self._issued.popitem(last=False)
        return key


_sequences: collections.OrderedDict[tuple, _Sequence] = collections.OrderedDict()


def _first_ranks(token: int, groups: str, device: torch.device) -> int:
    shared = torch.tensor([token], device=device)
    for name in groups.split():
        dist.broadcast(shared, group=torch_private.process_group_named(name), group_src=0)
    return int(shared)


def _agree(
    token: torch.Tensor, groups: str, device: torch.device, generator: torch.Generator | None = None
) -> torch.Tensor:
    if is_capturing(device):
        raise RuntimeError("ranks agree on a drawn key on the host, which a graph would freeze: pass a tensor as key=")
    sequence = _sequences.setdefault((groups, generator), _Sequence())
    _sequences.move_to_end((groups, generator))
    if len(_sequences) > REMEMBERED_SEQUENCES:
        _sequences.popitem(last=False)
    seeding = torch_private.last_seeding() if generator is None else generator.initial_seed()
    return key_tensor(sequence.key_for(int(token), seeding, groups, device), device)


AGREED_KEY = Operator(
    "agreed_key(Tensor token, str groups, Device device) -> Tensor",
    _agree,
    lambda token, groups, device: torch.empty(1, dtype=torch.int64, device=device),
)


def draw_agreed_key(mesh: Any, device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    groups = " ".join([mesh.get_group(dim).group_name for dim in range(mesh.ndim)])
    if generator is None:
        return AGREED_KEY(random_key(torch.device("cpu"), None), groups, device)
    return _agree(random_key(generator.device, generator), groups, device, generator)
