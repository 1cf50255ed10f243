"""The thread count, and parallel maps over one thread pool."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from functools import cache

THREAD_COUNT_VARIABLE = "EPITOOL_THREADS"
_worker_state = threading.local()


def get_thread_count() -> int:
    """Get $EPITOOL_THREADS or $OMP_NUM_THREADS, capped by the CPU affinity.

    Inside a parallel map, get the number of threads that are allocated to the current task.
    """
    if task_thread_count := getattr(_worker_state, "thread_count", 0):
        return task_thread_count
    cpu_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    requested = os.environ.get(THREAD_COUNT_VARIABLE) or os.environ.get("OMP_NUM_THREADS", "")
    return min(int(requested), cpu_count) if requested.isdecimal() and int(requested) else cpu_count


def limit_threads(thread_count: int | None) -> None:
    """Cap epitool's threads, and those of the numerical libraries that are not loaded yet."""
    if thread_count:
        os.environ[THREAD_COUNT_VARIABLE] = str(thread_count)
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "ZARR_THREADING__MAX_WORKERS"):
        os.environ[variable] = str(get_thread_count())
    # NumPy's matrix products are small, and run inside epitool's threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


@cache
def _get_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    # A forked child inherits the pool without its threads, so process_id is part of the cache key.
    return ThreadPoolExecutor(worker_count, thread_name_prefix="epitool")


def map_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map in order on the thread pool. It is faster only if `function` releases the GIL."""
    tasks = list(items)
    thread_count = get_thread_count()
    worker_count = min(thread_count, len(tasks))
    if worker_count <= 1 or hasattr(_worker_state, "thread_count"):
        return [function(task) for task in tasks]

    remainder = len(tasks) % worker_count

    def run_task(index: int) -> R:
        # The last tasks are too few to occupy every worker, so they get the idle workers' threads.
        is_in_remainder = index >= len(tasks) - remainder
        concurrency = remainder if is_in_remainder else worker_count
        _worker_state.thread_count = thread_count // concurrency
        return function(tasks[index])

    pool = _get_pool(thread_count, os.getpid())
    futures = [pool.submit(run_task, index) for index in range(len(tasks))]
    try:
        # Waking the caller for each result would preempt a worker.
        wait(futures, return_when=FIRST_EXCEPTION)
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def map_parallel_blas[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Run `map_parallel` with single-threaded BLAS, which would oversubscribe the cores."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        return map_parallel(function, items)


def map_prefetched[T, R](
    function: Callable[[T], R], items: Iterable[T], max_workers: int, prefetch_count: int = 1
) -> Iterator[R]:
    """Map a stream lazily and in order, with `prefetch_count` items in flight per worker."""
    worker_count = min(get_thread_count(), max_workers)
    if worker_count == 1:
        yield from map(function, items)
        return

    def run_task(item: T) -> R:
        _worker_state.thread_count = 1
        return function(item)

    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(worker_count, thread_name_prefix="epitool") as pool:
        for item in items:
            pending.append(pool.submit(run_task, item))
            if len(pending) > worker_count * prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def split_range(total: int, size: int) -> list[slice]:
    """Split range(total) into slices of at most `size`."""
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
