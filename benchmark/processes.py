"""New processes, for what must not share caches or a history with the rest of the run."""

import concurrent.futures
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator

CONTEXT = multiprocessing.get_context("spawn")

Start = Callable[[], concurrent.futures.Executor]


def pool(workers: int = 1) -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(workers, CONTEXT)


@contextlib.contextmanager
def group() -> Iterator[Start]:
    """Gives a function that starts one more process. They end together, since each takes seconds to end."""
    started = []

    def start() -> concurrent.futures.Executor:
        started.append(pool())
        return started[-1]

    try:
        yield start
    finally:
        with concurrent.futures.ThreadPoolExecutor(len(started) or 1) as threads:
            for each in started:
                threads.submit(each.shutdown)
