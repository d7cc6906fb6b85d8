"""Works out on the host which samples stochastic depth will keep next, without waiting for the GPU."""

import bisect
import functools

import numpy as np
import torch

from gems_dropout.rng import philox
from gems_dropout.rng.stock_stream import thread_count, uniform_of
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import rounded
from gems_dropout.runtime.targets import awaited_item, target
from gems_dropout.stock.sample_masks import Recipe

_WORDS = range(2**32)
_PROBE_SEED, _PROBE_OFFSET, _PROBE_COUNT, _PROBE_P = 2**63 + 2**33 + 7, 2**34 + 12, 4096, 0.3
_ODD_STREAM = "this PyTorch draws its samples in a way that the host cannot work out"


@functools.lru_cache(maxsize=1024)
def _kept_words(is_bernoulli: bool, dtype: torch.dtype, p: float) -> range:
    keep = float(np.float32(1 - p))
    if is_bernoulli:
        return range(bisect.bisect_left(_WORDS, keep, key=uniform_of))

    def uniform(word: int) -> float:
        return rounded(uniform_of(word), dtype)

    # Stock turns a uniform number that has been rounded to 1 into 0.
    stop = bisect.bisect_left(_WORDS, 1.0, key=uniform) if rounded(keep, dtype) < 1 else len(_WORDS)
    return range(bisect.bisect_left(_WORDS, 1.0, key=lambda word: rounded(uniform(word) + keep, dtype)), stop)


def kept_at(seed: int, offset: int, recipe: Recipe, dtype: torch.dtype, p: float, count: int) -> np.ndarray:
    """For a GPU's generator, and so few samples that each has a thread of its own."""
    words, kept = philox.first_words(seed, offset // 4, count), _kept_words(recipe.is_bernoulli, dtype, p)
    return (words >= kept.start) & (words < kept.stop)


@functools.cache
def _agrees_with_stock(device: torch.device, recipe: Recipe, dtype: torch.dtype) -> bool:
    generator = torch.Generator(device).manual_seed(_PROBE_SEED)
    generator.set_offset(_PROBE_OFFSET)
    stocks = recipe.drawn(torch.empty(_PROBE_COUNT, dtype=dtype, device=device), _PROBE_P, generator) >= 1
    ours = torch.from_numpy(kept_at(_PROBE_SEED, _PROBE_OFFSET, recipe, dtype, _PROBE_P, _PROBE_COUNT))
    return bool(awaited_item((stocks == ours.pin_memory().to(device, non_blocking=True)).all()))


def kept_next(device: torch.device, recipe: Recipe, dtype: torch.dtype, p: float, batch: int) -> np.ndarray:
    """The generator stays where it is."""
    count = recipe.count(batch)
    if target.has_stock:
        if count > thread_count(count, target.chip(device)) or not _agrees_with_stock(device, recipe, dtype):
            raise Declined(_ODD_STREAM)
        source = target.default_generator(device)
        kept = kept_at(source.initial_seed(), source.get_offset(), recipe, dtype, p, count)
    else:
        copy = torch.Generator().set_state(torch.get_rng_state())
        kept = (recipe.drawn(torch.empty(count, dtype=dtype, device=device), p, copy) >= 1).numpy()
    return np.broadcast_to(kept, batch)
