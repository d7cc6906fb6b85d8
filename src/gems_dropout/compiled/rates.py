"""Draws whose probability is an input of the graph, as a tensor on the host. One graph then serves any rate."""

import functools
from typing import Any

import torch
from torch import Tensor

from gems_dropout.compiled.draws import define, library
from gems_dropout.runtime.floats import widened

MAX_RATES = 1024  # whose tensors are kept


@functools.lru_cache(maxsize=MAX_RATES)
def on_host(number: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")


def _bernoulli(like: Tensor, rate: Tensor, site: int) -> Tensor:
    return torch.empty_like(like).bernoulli_(rate.item())


def _empty_like(like: Tensor, *rest: object, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype)


_BERNOULLI = define(
    "bernoulli_at(Tensor like, Tensor rate, int site) -> Tensor", _bernoulli, _empty_like, is_random=True
)

# It never runs, since the pass over the joint graph puts a draw of bits in its place.
library.define("keep_at(Tensor like, Tensor rate) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.register_fake("gems_dropout::keep_at", functools.partial(_empty_like, dtype=torch.bool), lib=library)
KEEP_AT: Any = torch.ops.gems_dropout.keep_at.default


def bernoulli_(input: Tensor, rate: Tensor, site: int) -> Tensor:
    """`site` keeps the compiler from merging two draws."""
    return input.copy_(_BERNOULLI(input.detach(), rate, site))


def dropout(input: Tensor, rate: Tensor, scale: Tensor) -> Tensor:
    """`rate` is the probability of keeping."""
    return (widened(input) * KEEP_AT(input.detach(), rate) * scale).to(input.dtype)
