"""New processes, for what must not share caches or a history with the rest of the run."""

import concurrent.futures
import multiprocessing

CONTEXT = multiprocessing.get_context("spawn")


def pool(workers: int = 1) -> concurrent.futures.ProcessPoolExecutor:
    return concurrent.futures.ProcessPoolExecutor(workers, CONTEXT)
