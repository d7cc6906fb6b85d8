"""Works out on the host which samples stochastic depth will keep next, without waiting for the GPU."""

import bisect
import functools
from typing import Any

import numpy as np
import torch

from gems_dropout.rng import philox
from gems_dropout.rng.stock_stream import thread_count, uniform_of
from gems_dropout.runtime import generator
from gems_dropout.runtime.declining import Declined
from gems_dropout.runtime.floats import rounded
from gems_dropout.runtime.targets import awaited_item, target
from gems_dropout.stock.sample_masks import Recipe

_ADVANCE = 4  # of the offset, since each thread takes one block
_BLOCKS_AT_ONCE = 16  # A model's draws follow each other, and NumPy takes little longer for more.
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


@functools.lru_cache(maxsize=8)
def _first_words(seed: int, run: int, count: int) -> np.ndarray:
    lows = np.arange(_BLOCKS_AT_ONCE, dtype=np.uint64)[:, None] + np.uint64(run * _BLOCKS_AT_ONCE)
    return philox.first_words(seed, lows, np.arange(count, dtype=np.uint64))


def kept_at(seed: int, offset: int, recipe: Recipe, dtype: torch.dtype, p: float, count: int) -> np.ndarray:
    """For a GPU's generator, and so few samples that each has a thread of its own."""
    run, at = divmod(offset // _ADVANCE, _BLOCKS_AT_ONCE)
    words, kept = _first_words(seed, run, count)[at], _kept_words(recipe.is_bernoulli, dtype, p)
    return (words >= kept.start) & (words < kept.stop)


@functools.cache
def _agrees_with_stock(device: torch.device, recipe: Recipe, dtype: torch.dtype) -> bool:
    source = target.new_generator(device, _PROBE_SEED, _PROBE_OFFSET)
    assert isinstance(source, torch.Generator)
    stocks = recipe.drawn(torch.empty(_PROBE_COUNT, dtype=dtype, device=device), _PROBE_P, source) >= 1
    ours = torch.from_numpy(kept_at(_PROBE_SEED, _PROBE_OFFSET, recipe, dtype, _PROBE_P, _PROBE_COUNT))
    is_same = (stocks == ours.to(device, non_blocking=True)).all()
    return source.get_offset() == _PROBE_OFFSET + _ADVANCE and bool(awaited_item(is_same))


class NextDraw:
    """The draw that a library would make from the generator as that is now."""

    def __init__(self, device: torch.device, recipe: Recipe, dtype: torch.dtype, p: float, batch: int) -> None:
        self._device, self._recipe, self._dtype, self._p, self._batch = device, recipe, dtype, p, batch
        self._generator = generator.stocks_generator(device)
        self._start = self._position()

    def _position(self) -> Any:
        source = self._generator
        return (
            (source.initial_seed(), source.get_offset()) if target.has_stock else source.get_state().numpy().tobytes()
        )

    def _numbers(self, source: torch.Generator | None = None) -> torch.Tensor:
        empty = torch.empty(self._recipe.count(self._batch), dtype=self._dtype, device=self._device)
        return self._recipe.drawn(empty, self._p, source)

    def kept(self) -> np.ndarray:
        """For each sample. The generator stays where it is."""
        device, recipe, count = self._device, self._recipe, self._recipe.count(self._batch)
        if not target.has_stock:
            kept = (self._numbers(self._generator.clone_state()) >= 1).numpy()
        elif count <= thread_count(count, target.chip(device)) and _agrees_with_stock(device, recipe, self._dtype):
            kept = kept_at(self._start[0], self._start[1], recipe, self._dtype, self._p, count)
        else:
            raise Declined(_ODD_STREAM)
        return kept if recipe.is_per_sample else kept.repeat(self._batch)

    def make(self) -> bool:
        """Moves the generator as the library would. False if another thread has drawn in the meantime."""
        if target.has_stock and not generator.may_collide(self._device):
            return generator.reserve(self._device, _ADVANCE) == self._start
        is_as_foreseen = self._position() == self._start
        self._numbers()
        return is_as_foreseen
