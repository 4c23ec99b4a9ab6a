"""When helpers start, and what the consumer gets from them."""

import os
import threading
from types import SimpleNamespace

import pytest

from shardmill.tasks.executors import executor, helper_pool
from shardmill.tasks.executors.helper_pool import HelperPool
from tests.tasks.conversion.core_counts import CORE_COUNT, force_helpers, list_running_descendants

pytestmark = pytest.mark.integration


def create_pool():
    def invert(number):
        return threading.Lock() if number == "lock" else (1 / number, os.getpid())

    pool = HelperPool(lambda: invert, "math")
    with pool.measure_work():
        os.getpid()
    return pool


def test_failed_item_has_no_result_and_leaves_no_stale_one(monkeypatch):
    force_helpers(monkeypatch)
    items = [1, 0, 2, threading.Lock(), "lock", 4, 5, 10]
    pairs = list(create_pool().map(items, lambda item: item))
    assert [item for item, _ in pairs] == items
    assert [result and result[0] for _, result in pairs] == [1, None, 0.5, None, None, 0.25, 0.2, 0.1]
    assert len({result[1] for _, result in pairs if result} - {os.getpid()}) == CORE_COUNT


def test_read_ahead_is_bounded_and_closing_ends_the_helpers(monkeypatch):
    force_helpers(monkeypatch)
    initial_descendants = list_running_descendants()
    items = iter(range(1, 100))
    pairs = create_pool().map(items, lambda item: item)
    assert [next(pairs)[0] for _ in range(10)] == list(range(1, 11))
    assert next(items) == 11 + CORE_COUNT
    assert len(list_running_descendants() - initial_descendants) == 1 + CORE_COUNT  # With the fork server.
    pairs.close()
    assert list_running_descendants() <= initial_descendants


@pytest.mark.parametrize(
    ("core_count", "work_seconds", "cpu_seconds", "read_seconds", "expected_start_count"),
    [
        pytest.param(4, 0.2, 0.2, 0.1, 1, id="slow"),
        pytest.param(1, 0.2, 0.2, 0.1, 0, id="one core"),
        pytest.param(4, 0.01, 0.01, 0.001, 0, id="little work"),
        pytest.param(4, 0.2, 0.2, 1.0, 0, id="reading is slower"),
        pytest.param(4, 0.2, 0.7, 0.1, 0, id="multithreaded"),
    ],
)
def test_helpers_start_only_where_they_save_time(
    monkeypatch, core_count, work_seconds, cpu_seconds, read_seconds, expected_start_count
):
    clock = SimpleNamespace(now=1.0, cpu=0.0, monotonic=lambda: clock.now, process_time=lambda: clock.cpu)
    start_attempts = []

    def fail_to_start(preload):
        start_attempts.append(preload)
        raise BlockingIOError

    monkeypatch.setattr(helper_pool, "time", clock)
    monkeypatch.setattr(helper_pool, "ForkServer", fail_to_start)
    monkeypatch.setattr(executor, "_worker_core_count", core_count)
    pool = HelperPool(lambda: abs, "math")
    for _, result in pool.map(range(10), lambda item: item):
        assert result is None
        with pool.measure_work():
            clock.now += work_seconds
            clock.cpu += cpu_seconds
        clock.now += read_seconds
    assert len(start_attempts) == expected_start_count
