"""New processes, for what must not share caches or a history with the rest of the run."""

import concurrent.futures
import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator

import triton

import gems_dropout

CONTEXT = multiprocessing.get_context("spawn")

Start = Callable[[], concurrent.futures.Executor]


def _hash_kernels() -> None:
    modules = [module for name, module in sorted(sys.modules.items()) if name.startswith(gems_dropout.__name__)]
    for module in modules:
        for each in vars(module).values():
            if isinstance(each, triton.JITFunction):
                hash(each)


def compilers(workers: int) -> concurrent.futures.Executor:
    """Processes whose kernels this one will find in Triton's cache.

    Triton 3.6's key for a kernel depends on which others were hashed before it, so all hash them in one order first.
    """
    _hash_kernels()
    return concurrent.futures.ProcessPoolExecutor(workers, CONTEXT, _hash_kernels)


@contextlib.contextmanager
def group() -> Iterator[Start]:
    """Gives a function that starts one more process. They end together, since each takes seconds to end."""
    started = []

    def start() -> concurrent.futures.Executor:
        started.append(concurrent.futures.ProcessPoolExecutor(1, CONTEXT))
        return started[-1]

    try:
        yield start
    finally:
        with concurrent.futures.ThreadPoolExecutor(len(started) or 1) as threads:
            for each in started:
                threads.submit(each.shutdown)
