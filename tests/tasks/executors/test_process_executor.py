"""What `ProcessExecutor` guarantees beyond the contract in test_executor.py."""

import os
import time
from contextlib import closing

import psutil
import pytest

from shardmill.processes.fork_server import ForkServer
from shardmill.tasks.executors.process_executor import ProcessExecutor
from tests.support.servers import wait_until

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def executor():
    with closing(ForkServer()) as fork_server:
        yield ProcessExecutor(lambda: fork_server, max_worker_count=2)


def test_closing_the_iterator_terminates_running_tasks(executor, tmp_path):
    pid_file = tmp_path / "pid"
    pid_file.touch()

    def sleep(seconds):
        if seconds:
            pid_file.write_text(str(os.getpid()))
        while not pid_file.read_text():  # A worker gets its item only while the iterator is advanced.
            time.sleep(0.01)
        time.sleep(seconds)

    with closing(executor.map_unordered(sleep, [600, 0])) as results:
        assert next(results) == (0, None)
        pid = int(pid_file.read_text())
        assert psutil.pid_exists(pid)
    wait_until(lambda: not psutil.pid_exists(pid), "the worker to exit", timeout=10)


def test_argument_that_the_worker_cannot_unpickle_raises_its_error(executor):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    for items, shared in [([Unloadable()], 1), ([1], Unloadable())]:
        with pytest.raises(ValueError, match="not a number"):
            list(executor.map_unordered(max, items, shared))
