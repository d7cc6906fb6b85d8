"""How the kernels get from a tile of scores to the softmax's input, which is here called the logits.

A tile is `(batch, query, first_key, key)`, where `query` is a column vector and `key` a row vector.
"""

from typing import NamedTuple

from gems_dropout.runtime.floats import narrow, widen
from gems_dropout.runtime.language import KernelArgument, tl, triton
from gems_dropout.tiling.batches import Matrices, load_tile


class Filling(NamedTuple):
    mask: KernelArgument = None  # `Matrices`, or None if nothing is filled in
    fills_if: KernelArgument = None  # the mask's value where the logit is replaced
    is_first: KernelArgument = None  # whether that comes before the biases
    value: KernelArgument = None
    value_ptr: KernelArgument = None


class Logits(NamedTuple):
    """What is None is left out."""

    scores: KernelArgument  # `Matrices`, or None in a backward that needs none
    scale: KernelArgument
    bias: Matrices | None
    second_bias: Matrices | None
    filling: Filling
    # How many of the scale and the two biases round to the scores' dtype, as stock's do. A sum may then overflow.
    narrow_steps: tl.constexpr
    is_scale_exact: KernelArgument = None  # as a power of two is, up to 1
    is_ragged: KernelArgument = None  # whether the last tile may reach beyond the last key


@triton.jit
def load_at(place: Matrices, tile: tl.tuple) -> tl.tensor:
    return widen(load_tile(place, tile[0], tile[1], tile[3]))


@triton.jit
def is_filled(tile: tl.tuple, filling: Filling) -> tl.tensor:
    return (load_tile(filling.mask, tile[0], tile[1], tile[3]) != 0) == filling.fills_if


@triton.jit
def _filled(value: tl.tensor, tile: tl.tuple, filling: Filling, IS_FIRST: tl.constexpr) -> tl.tensor:
    if filling.mask is not None:  # noqa: SIM102
        if filling.is_first == IS_FIRST:
            if filling.value_ptr is not None:
                filler = widen(tl.load(filling.value_ptr))
            else:
                filler = tl.full((), filling.value, tl.float32)
            value = tl.where(is_filled(tile, filling), filler, value)
    return value


@triton.jit
def _rounded(value: tl.tensor, logits: Logits, STEP: tl.constexpr) -> tl.tensor:
    if logits.narrow_steps > STEP:
        value = widen(narrow(value, logits.scores.pointer.dtype.element_ty))
    return value


@triton.jit
def logits_at(tile: tl.tuple, logits: Logits) -> tl.tensor:
    """-inf beyond the last key."""
    value = load_at(logits.scores, tile)
    if logits.scale is not None:
        value *= tl.full((), logits.scale, tl.float32)
        if not logits.is_scale_exact:
            value = _rounded(value, logits, 0)
    value = _filled(value, tile, logits.filling, True)
    if logits.bias is not None:
        value = _rounded(value + load_at(logits.bias, tile), logits, 1)
    if logits.second_bias is not None:
        value = _rounded(value + load_at(logits.second_bias, tile), logits, 2)
    value = _filled(value, tile, logits.filling, False)
    if logits.is_ragged:
        value = tl.where(tile[3] < logits.scores.columns_in_units * logits.scores.unit, value, -float("inf"))
    return value
