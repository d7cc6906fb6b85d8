"""How a kernel comes by the portable stream's key: from a tensor, as a number, or by drawing it as `randint` does."""

import functools
from typing import NamedTuple

import torch

from gems_dropout.rng import philox
from gems_dropout.rng.mask import State, draw_of, drawing_state, read_word, reading_state, write_once
from gems_dropout.runtime.language import tl, triton
from gems_dropout.runtime.plan import Draft, Drawn, TensorSpec, Unsigned

RANDINT_ADVANCE = 4
# Every thread draws the key anew, which adds up to a tenth to a kernel. Beyond this, a launch of its own is cheaper.
MAX_ELEMENTS_TO_DRAW_FOR = 2**25

_KEY_IN_FIRST_SLOT = TensorSpec(slot=0, dtype=torch.int64, shape=(1,), strides=(1,))


class ToBeDrawn(NamedTuple):
    """In place of a key."""

    in_kernel: bool  # or by a call of `randint`, which gives the same


KeySource = TensorSpec | int | ToBeDrawn  # The replayer passes an int as the seed.


def key_state(
    draft: Draft, threshold: Unsigned, key: KeySource, is_needed_again: bool
) -> tuple[State, TensorSpec | None]:
    """The state, and the tensor that will hold the key if that is needed again."""
    if isinstance(key, ToBeDrawn) and not key.in_kernel:
        draft.first_slot = functools.partial(random_key, draft.device)
        return reading_state(threshold, _KEY_IN_FIRST_SLOT), _KEY_IN_FIRST_SLOT if is_needed_again else None
    # A caller's tensor is copied too, since it may be stepped before backward runs.
    copy = draft.empty(torch.int64, (1,), (1,)) if is_needed_again else None
    if isinstance(key, TensorSpec):
        return reading_state(threshold, key, copy), copy
    if isinstance(key, int):
        return State(threshold, seed=Drawn.SEED, copy_ptr=copy), copy
    return drawing_state(draft, threshold, RANDINT_ADVANCE, copy), copy


@triton.jit
def key_of(state: State) -> tl.tensor:
    if state.source_ptr is not None:
        key = read_word(state.source_ptr)
    elif state.offset is None:
        key = state.seed.to(tl.uint64)
    else:
        seed, offset = draw_of(state)
        words = philox.block(seed, offset >> 2, tl.full((), 0, tl.uint64))
        bits = (words[0].to(tl.uint64) << 32) | words[1].to(tl.uint64)
        # Modulo the range, which is 2^64 - 1, and counted from -2^63.
        key = tl.where(bits == tl.full((), 2**64 - 1, tl.uint64), 0, bits) ^ tl.full((), 2**63, tl.uint64)
    if state.copy_ptr is not None:
        write_once(state.copy_ptr, key)
    return key


def random_key(device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """`randint` is an op that compilers never merge, graphs replay afresh, and `vmap` has a rule for."""
    if generator is None:
        return torch.randint(-(2**63), 2**63 - 1, (1,), device=device)
    return torch.randint(-(2**63), 2**63 - 1, (1,), device=generator.device, generator=generator).to(device)
