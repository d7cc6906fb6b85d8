"""Shows the ops an input as local memory, with the place of that memory in the whole tensor's mask."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from gems_dropout.explicit.agreement import draw_agreed_key
from gems_dropout.explicit.call_checks import check_not_checkpointed
from gems_dropout.explicit.key_tensors import Key, key_tensor
from gems_dropout.ops.common.checks import is_distributed
from gems_dropout.rng.keys import random_key
from gems_dropout.tiling.strides import dense_strides, memory_order, row_major

TensorOrNone = TypeVar("TensorOrNone", torch.Tensor, None)


def replicated_like(parameter: torch.Tensor | None, input: Any) -> Any:
    """Beside a DTensor, an ordinary tensor counts as the same on every rank."""
    if parameter is None or is_distributed(parameter) or not is_distributed(input):
        return parameter
    from torch.distributed.tensor import DTensor, Replicate

    mesh = input.device_mesh
    return DTensor.from_local(parameter, mesh, [Replicate()] * mesh.ndim, run_check=False)


def splits_products(input: Any, weight: Any) -> bool:
    """Whether the ranks share out a linear layer's columns or outputs, and not just its rows."""
    splits_input = is_distributed(input) and any(each.is_shard(input.dim() - 1) for each in input.placements)
    return splits_input or (is_distributed(weight) and any(each.is_shard() for each in weight.placements))


class Whole:
    """An ordinary tensor, which is its own only shard."""

    def __init__(self, input: torch.Tensor) -> None:
        self.input = input

    def start(self, strides: Sequence[int]) -> int:
        return 0

    def draw_key(self, generator: torch.Generator | None) -> torch.Tensor:
        return random_key(self.input.device, generator)

    def own_key(self, key: Key | None, generator: torch.Generator | None) -> torch.Tensor:
        """A key that belongs to this call alone. The caller may step a tensor before backward runs."""
        if key is not None:
            return key.clone() if isinstance(key, torch.Tensor) else key_tensor(key, self.input.device)
        if generator is not None:
            check_not_checkpointed()
        return self.draw_key(generator)

    def local(self, tensor: TensorOrNone) -> TensorOrNone:
        return tensor

    def local_parameter(self, parameter: TensorOrNone) -> TensorOrNone:
        return parameter

    def local_broadcast(self, tensor: TensorOrNone, own_dims: int) -> TensorOrNone:
        return tensor

    def join(self, local: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return local


class Sharded(Whole):
    """A DTensor. Partial placements are reduced first."""

    def __init__(self, input: Any, *, whole_rows: bool) -> None:
        from torch.distributed.tensor import Replicate, Shard

        super().__init__(input)
        self.mesh = input.device_mesh
        self.placements: list = [Replicate() if each.is_partial() else each for each in input.placements]
        for placement in self.placements:
            if type(placement) is not Replicate and type(placement) is not Shard:  # Dynamo cannot trace `in` here.
                raise ValueError(f"input has the placement {placement!r}; redistribute it to Shard or Replicate")
            if whole_rows and placement.is_shard(input.dim() - 1):
                raise ValueError("input is sharded on its last dimension, which the norm needs whole")

    def start(self, strides: Sequence[int]) -> int:
        sizes, start = list(self.input.shape), 0
        for mesh_dim, placement in enumerate(self.placements):
            if placement.is_shard():
                # Shards are `torch.chunk`'s: all equal, but for a short one and then empty ones.
                size = sizes[placement.dim]
                chunk = (size + self.mesh.size(mesh_dim) - 1) // self.mesh.size(mesh_dim)
                first = min(chunk * self.mesh.get_local_rank(mesh_dim), size)
                sizes[placement.dim] = min(chunk, size - first)
                start += first * strides[placement.dim]
        return start

    def draw_key(self, generator: torch.Generator | None) -> torch.Tensor:
        return draw_agreed_key(self.mesh, self.input.device, generator)

    def local(self, tensor: TensorOrNone) -> TensorOrNone:
        return None if tensor is None else self._placed(tensor, self.placements).to_local()

    def local_parameter(self, parameter: TensorOrNone) -> TensorOrNone:
        """Each rank's rows give only a part of a parameter's gradient."""
        from torch.distributed.tensor import Partial, Replicate, Shard

        if parameter is None:
            return None
        parameter, last = replicated_like(parameter, self.input), self.input.dim() - 1
        placements = [Shard(0) if each.is_shard(last) else Replicate() for each in self.placements]
        grad_placements = [
            Partial() if each.is_shard() and not each.is_shard(last) else own
            for each, own in zip(self.placements, placements, strict=True)
        ]
        return self._placed(parameter, placements).to_local(grad_placements=grad_placements)

    def local_broadcast(self, tensor: TensorOrNone, own_dims: int) -> TensorOrNone:
        """It broadcasts to the input but for its last `own_dims`, or has fewer heads.

        Ranks that share it share out its gradient.
        """
        from torch.distributed.tensor import Partial, Replicate, Shard

        if tensor is None:
            return None
        placements: list = []
        for each in self.placements:
            dim = each.dim - self.input.dim() + tensor.dim() if each.is_shard() else -1
            is_split = 0 <= dim < tensor.dim() - own_dims and self._splits(tensor.shape[dim], each.dim)
            placements.append(Shard(dim) if is_split else Replicate())
        pairs = zip(self.placements, placements, strict=True)
        grad_placements = [Partial() if each.is_shard() and not own.is_shard() else own for each, own in pairs]
        return self._placed(tensor, placements).to_local(grad_placements=grad_placements)

    def _splits(self, size: int, dim: int) -> bool:
        """Whether an operand of that size is sharded with the input's dimension."""
        if size == self.input.shape[dim] or size == 1:
            return size == self.input.shape[dim]
        ranks = math.prod([self.mesh.size(at) for at, each in enumerate(self.placements) if each.is_shard(dim)])
        if size % ranks:
            raise ValueError(f"{size} heads of keys and values cannot be shared out among {ranks} ranks: repeat them")
        return True

    def join(self, local: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        if local.is_contiguous():
            strides = row_major(shape)
        else:
            strides = dense_strides(shape, memory_order(self.input.stride()))
        return DTensor.from_local(
            local, self.mesh, self.placements, run_check=False, shape=torch.Size(shape), stride=strides
        )

    def _placed(self, tensor: Any, placements: Sequence) -> Any:
        return tensor if list(tensor.placements) == list(placements) else tensor.redistribute(self.mesh, placements)


def shards_of(input: torch.Tensor, *, whole_rows: bool = False) -> Whole:
    return Sharded(input, whole_rows=whole_rows) if is_distributed(input) else Whole(input)
