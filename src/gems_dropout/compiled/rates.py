"""Draws whose probability is an input of the graph, as a tensor on the host. One graph then serves any rate."""

import functools
from typing import Any

import torch
from torch import Tensor

from gems_dropout.compiled.draws import define, library
from gems_dropout.runtime.floats import widened
from gems_dropout.runtime.plan import Ints

MAX_RATES = 1024  # whose tensors are kept


@functools.lru_cache(maxsize=MAX_RATES)
def on_host(number: float, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device="cpu")


def _empty(rate: Tensor, shape: Ints, strides: Ints, dtype: torch.dtype, device: torch.device, site: int) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


_BERNOULLI = define(
    "bernoulli_at(Tensor rate, SymInt[] shape, SymInt[] strides, ScalarType dtype, Device device, int site) -> Tensor",
    lambda rate, *noise: _empty(rate, *noise).bernoulli_(rate.item()),
    _empty,
    is_random=True,
)

# It never runs, since the pass over the joint graph puts a draw of bits in its place.
library.define("keep_at(Tensor like, Tensor rate) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
torch.library.register_fake(
    "gems_dropout::keep_at", lambda like, rate: torch.empty_like(like, dtype=torch.bool), lib=library
)
KEEP_AT: Any = torch.ops.gems_dropout.keep_at.default


def bernoulli_(input: Tensor, rate: Tensor, site: int) -> Tensor:
    """`site` keeps the compiler from merging two draws."""
    return input.copy_(_BERNOULLI(rate, input.shape, torch.empty_like(input).stride(), input.dtype, input.device, site))


def dropout(input: Tensor, rate: Tensor, scale: Tensor) -> Tensor:
    """`rate` is the probability of keeping."""
    return (widened(input) * KEEP_AT(input.detach(), rate) * scale).to(input.dtype)
