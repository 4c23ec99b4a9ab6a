"""The contract of `Executor`, for each implementation."""

import itertools
import os
import signal
import threading
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from shardmill.processes.fork_server import ForkServer
from shardmill.tasks.executors import scheduling
from shardmill.tasks.executors.dask_executor import DaskExecutor
from shardmill.tasks.executors.executor import WorkerKilledError, report_progress
from shardmill.tasks.executors.local_cluster import LocalDaskCluster
from shardmill.tasks.executors.process_executor import ProcessExecutor
from tests.support.servers import wait_until
from tests.support.worker_functions import wait_for_second_worker

pytestmark = pytest.mark.integration

WORKER_COUNT = 2


@pytest.fixture(scope="module", params=["processes", "dask"])
def executor(request):
    with closing(ForkServer()) as fork_server:
        if request.param == "processes":
            yield ProcessExecutor(lambda: fork_server, WORKER_COUNT)
        else:
            with closing(LocalDaskCluster(lambda: fork_server, WORKER_COUNT)) as cluster:
                yield DaskExecutor(cluster)


@pytest.fixture
def kill_log(tmp_path):
    """Return a function that kills its process, and one that checks that those died and counts them."""

    def kill_worker():
        (tmp_path / f"killed-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    def count_kills():
        pids = [int(path.name.removeprefix("killed-")) for path in tmp_path.glob("killed-*")]
        wait_until(lambda: not any(map(psutil.pid_exists, pids)), "the killed workers to exit")
        return len(pids)

    return kill_worker, count_kills


def test_each_item_is_yielded_once_with_its_result(executor):
    results = executor.map_unordered(pow, iter(range(30)), 2)
    assert sorted(results) == [(number, number**2) for number in range(30)]
    assert list(executor.map_unordered(abs, [])) == []


def test_items_and_results_may_exceed_the_socket_buffer(executor):
    items = [letter * 3_000_000 for letter in "abc"]
    assert dict(executor.map_unordered(str.upper, items)) == {item: item.upper() for item in items}


def test_tasks_run_concurrently_in_other_processes_with_distinct_random_states(executor, tmp_path):
    def draw_number(item):
        return wait_for_second_worker(item, tmp_path), np.random.random()

    pids, numbers = zip(*dict(executor.map_unordered(draw_number, "ab")).values(), strict=True)
    assert len({os.getpid(), *pids}) == 3
    assert len(set(numbers)) == 2
    assert executor.get_parallelism(float("inf")) == WORKER_COUNT


def test_unbounded_input_is_consumed_a_bounded_distance_ahead(executor):
    items = itertools.count()
    with closing(executor.map_unordered(abs, items)) as results:
        assert len(list(itertools.islice(results, 50))) == 50
    # Up to two tasks for each worker are in flight, and as many results wait to be yielded.
    assert next(items) <= 50 + 4 * WORKER_COUNT


def test_closing_the_iterator_cancels_the_remaining_items(executor, tmp_path):
    def create_file(index):
        (tmp_path / str(index)).touch()

    with closing(executor.map_unordered(create_file, range(100))) as results:
        next(results)
    assert dict(executor.map_unordered(abs, [-1, -2])) == {-1: 1, -2: 2}
    assert len(os.listdir(tmp_path)) <= 4 * WORKER_COUNT


@pytest.mark.parametrize("error_type", [ZeroDivisionError, TimeoutError, ConnectionResetError, EOFError])
def test_task_error_is_raised_with_its_type(executor, error_type):
    def raise_error(item):
        raise error_type(f"item {item}")

    with pytest.raises(error_type, match="item 7"):
        list(executor.map_unordered(raise_error, [7]))


def test_unpicklable_error_is_not_reported_as_a_crash(executor):
    def raise_error(item):
        raise ValueError("has a lock", threading.Lock())

    with pytest.raises(Exception, match="has a lock"):
        list(executor.map_unordered(raise_error, [1]))


def test_progress_arrives_while_the_task_runs(executor, tmp_path):
    def wait_for_file(path):
        report_progress([1, 2])
        while not path.exists():
            time.sleep(0.01)

    def write_sum(path, numbers):
        path.write_text(str(sum(numbers)))

    list(executor.map_unordered(wait_for_file, [tmp_path / "sum"], on_progress=write_sum))
    assert (tmp_path / "sum").read_text() == "3"


def test_item_is_repeated_after_one_crash(executor, kill_log, tmp_path):
    kill_worker, count_kills = kill_log

    def negate_or_crash_once(number):
        if number == 3 and not any(tmp_path.iterdir()):
            kill_worker()
        return -number

    assert sorted(executor.map_unordered(negate_or_crash_once, range(8))) == [(n, -n) for n in range(8)]
    assert count_kills() == 1


def test_only_the_part_that_repeatedly_crashes_is_reported(executor, kill_log, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_CRASH_COUNT", 2)
    kill_worker, count_kills = kill_log

    def sum_or_crash(numbers):
        if min(numbers) < 0:
            kill_worker()
        return sum(numbers)

    def split_group(numbers):
        return [(number,) for number in numbers]

    results = {}
    with pytest.raises(WorkerKilledError, match=r"out of memory on \(-1,\)\.") as failure:
        results.update(executor.map_unordered(sum_or_crash, [(1, -1, 2), (3,), (4,)], split_item=split_group))
    assert failure.value.items == [(-1,)]
    assert results == {(number,): number for number in (1, 2, 3, 4)}
    assert count_kills() == 4  # In its group, beside other items, and twice alone.
