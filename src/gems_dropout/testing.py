"""Reproduce a GPU's masks without one."""

import contextlib
from collections.abc import Iterator

from gems_dropout.rng.stock_stream import STOCK_BLOCK_THREADS
from gems_dropout.runtime.replayers.planned_function import emulating
from gems_dropout.runtime.targets import EmulatedGenerator, target

__all__ = ["emulate_cuda"]


@contextlib.contextmanager
def emulate_cuda(
    seed: int, offset: int = 0, *, multiprocessors: int = 132, threads_per_multiprocessor: int = 2048
) -> Iterator[EmulatedGenerator]:
    """Within the block, served CPU tensors draw as they would on a GPU whose generator is at `(seed, offset)`.

    The defaults describe an H100. The yielded object's `offset` advances as that generator's would.
    """
    if target.has_stock:
        raise RuntimeError("emulate_cuda needs the interpreter: set TRITON_INTERPRET=1 before Triton is imported")
    if not 0 <= offset < 2**64 or offset % 4:
        raise ValueError(f"offset must be a multiple of 4 in [0, 2^64), but got {offset}")
    if multiprocessors < 1 or threads_per_multiprocessor < STOCK_BLOCK_THREADS:
        raise ValueError(
            f"multiprocessors must be at least 1 and threads_per_multiprocessor at least {STOCK_BLOCK_THREADS}"
        )
    chip = target.own_chip(target.current_device())._replace(
        multiprocessors=multiprocessors, threads_per_multiprocessor=threads_per_multiprocessor
    )
    generator = EmulatedGenerator(seed % 2**64, offset, chip)
    with emulating(generator):
        yield generator
