"""Makes the one-element int64 tensor that decides a mask."""

import operator

import torch

from gems_dropout.explicit.library import Operator
from gems_dropout.runtime.plan import as_int64

Key = int | torch.Tensor


def _from_halves(high: int, low: int, device: torch.device) -> torch.Tensor:
    return torch.full((1,), as_int64(high << 32 | low), dtype=torch.int64, device=device)


# An op, so that a compiler does not fold a symbolic key into 32-bit index arithmetic.
KEY_FROM_INT = Operator(
    "key_from_int(SymInt high, SymInt low, Device device) -> Tensor",
    _from_halves,
    lambda high, low, device: torch.empty(1, dtype=torch.int64, device=device),
)


def key_tensor(key: Key, device: torch.device) -> torch.Tensor:
    if isinstance(key, torch.Tensor):
        return key
    if not isinstance(key, int | torch.SymInt):
        key = operator.index(key)
    make = KEY_FROM_INT.op if torch.compiler.is_compiling() or isinstance(key, torch.SymInt) else _from_halves
    return make(key // 2**32 % 2**32, key % 2**32, device)
