import threading

import pytest

from epitool.runtime import parallel


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_prefetched_keeps_order_with_bounded_prefetch(monkeypatch, thread_count):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: thread_count)
    numbers = iter(range(100))
    squares = parallel.map_prefetched(lambda number: number**2, numbers, max_workers=2)
    assert [next(squares) for _ in range(10)] == [number**2 for number in range(10)]
    assert next(numbers) <= 12


def test_map_prefetched_raises_after_earlier_results(monkeypatch):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    inverses = parallel.map_prefetched(lambda number: 1 / number, [1, 2, 0, 4], max_workers=3)
    assert [next(inverses), next(inverses)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(inverses)


def test_map_parallel_gives_idle_threads_to_last_tasks(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setenv(parallel.THREAD_COUNT_VARIABLE, "4")
    thread_counts = parallel.map_parallel(lambda _: parallel.get_thread_count(), range(6))
    assert thread_counts == [1, 1, 1, 1, 2, 2]


def test_map_parallel_cancels_pending_tasks_on_failure(monkeypatch):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
    started = []
    released = threading.Event()

    def run_task(number):
        started.append(number)
        if number == 0:
            raise KeyError(number)
        released.wait(10)

    with pytest.raises(KeyError):
        parallel.map_parallel(run_task, range(50))
    released.set()
    parallel.map_parallel(abs, range(2))
    assert len(started) <= 3
