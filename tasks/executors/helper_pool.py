"""Processes that help one task, when its worker has several cores and the GIL allows it only one.

This is parallelism inside a task, and not an `Executor`. The task can compute every result by itself, so
any failure of a helper costs only time.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from shardmill.processes.fork_server import ForkServer
from shardmill.tasks.executors.executor import get_worker_core_count
from shardmill.tasks.executors.worker_process import EventType, WorkerProcess
from shardmill.threads import read_ahead

START_AFTER_SECONDS = 0.5
"""The time spent in `HelperPool.measure_work` after which more processes repay their start."""

_MAX_HELPER_COUNT = 16
"""More helpers would only wait for the process that reads and writes the shard."""
_MULTITHREADED_CORE_COUNT = 1.5
"""Work that occupies this many cores, and also half of the task's, needs no helpers."""


@dataclass
class _Request[Item, Result]:
    item: Item
    helper: WorkerProcess | None = None
    """The helper whose reply has not been received yet."""
    result: Result | None = None


class HelperPool[Item, Result]:
    """Computes results ahead of one consumer, in processes that start once there is enough work.

    Args:
        create_function: A picklable factory, from which each helper gets its function.
        module_name: The module that the helpers need, which is imported once for all of them.
    """

    def __init__(self, create_function: Callable[[], Callable[[Any], Result]], module_name: str) -> None:
        self._create_function = create_function
        self._module_name = module_name
        self._first_work_time: float | None = None
        self._work_seconds = self._work_cpu_seconds = self._last_work_seconds = 0.0
        self._has_started = False
        self._starting_helpers: list[WorkerProcess] = []
        self._idle_helpers: list[WorkerProcess] = []
        self._running_requests: deque[_Request[Item, Result]] = deque()

    @contextmanager
    def measure_work(self) -> Iterator[None]:
        """Count the time in the block as work that a helper could have done."""
        start_time, start_cpu_time = time.monotonic(), time.process_time()
        self._first_work_time = self._first_work_time or start_time
        yield
        self._last_work_seconds = time.monotonic() - start_time
        self._work_seconds += self._last_work_seconds
        self._work_cpu_seconds += time.process_time() - start_cpu_time

    def map(
        self, items: Iterable[Item], build_argument: Callable[[Item], Any]
    ) -> Generator[tuple[Item, Result | None]]:
        """Pair each item with a helper's result. Call it once. Closing the generator kills the helpers.

        Args:
            items: They are read ahead by one for each helper. An error is raised after the earlier items.
            build_argument: Returns the argument that is sent to a helper for an item.

        Yields:
            Each item in order, with its result. That is None if no helper was ready, the helper raised an
            exception or died, or a value could not be pickled. The consumer must then compute it, in
            `measure_work`.
        """
        with ExitStack() as exit_stack:
            requests = (self._submit_item(item, build_argument, exit_stack) for item in items)
            for request in read_ahead(requests, self._get_read_ahead_depth):
                while request.helper:
                    self._receive_oldest_reply()
                yield request.item, request.result

    def _get_read_ahead_depth(self) -> int:
        """Helpers that are starting count once one is ready, so that they soon get an item too."""
        ready_count = len(self._idle_helpers) + len(self._running_requests)
        return ready_count and ready_count + len(self._starting_helpers)

    def _submit_item(
        self, item: Item, build_argument: Callable[[Item], Any], exit_stack: ExitStack
    ) -> _Request[Item, Result]:
        if not self._has_started and get_worker_core_count() > 1 and self._is_start_justified():
            self._start_helpers(exit_stack)
        self._collect_started_helpers()
        while self._running_requests and not self._idle_helpers:
            connections = [helper.connection for helper in self._starting_helpers]
            oldest_helper = self._running_requests[0].helper
            assert oldest_helper
            if oldest_helper.connection in wait([oldest_helper.connection, *connections]):
                self._receive_oldest_reply()
            self._collect_started_helpers()
        request = _Request[Item, Result](item)
        if self._idle_helpers:
            argument = build_argument(item)
            with suppress(Exception):  # Pickling raises many types, and does so before anything is sent.
                self._idle_helpers[-1].send_item(argument)
                request.helper = self._idle_helpers.pop()
                self._running_requests.append(request)
        return request

    def _receive_oldest_reply(self) -> None:
        request = self._running_requests.popleft()
        helper, request.helper = request.helper, None
        assert helper
        event = helper.receive_event()
        if event.type is EventType.RESULT:
            request.result = event.value
        if event.type is not EventType.EXITED:
            self._idle_helpers.append(helper)

    def _is_start_justified(self) -> bool:
        if self._first_work_time is None or self._work_seconds < START_AFTER_SECONDS:
            return False
        # Sending a batch costs about as much as reading and writing it.
        is_bottleneck = self._work_seconds > (time.monotonic() - self._first_work_time) / 2
        multithreaded_core_count = max(_MULTITHREADED_CORE_COUNT, get_worker_core_count() / 2)
        return is_bottleneck and self._work_cpu_seconds < multithreaded_core_count * self._work_seconds

    def _start_helpers(self, exit_stack: ExitStack) -> None:
        self._has_started = True
        create_function = partial(_create_single_threaded, self._create_function)
        with suppress(OSError):  # At the limit on processes or descriptors, the task continues without more.
            fork_server = ForkServer(preload=[self._module_name])
            exit_stack.callback(fork_server.close)
            for _ in range(min(get_worker_core_count(), _MAX_HELPER_COUNT)):
                self._starting_helpers.append(WorkerProcess(fork_server, create_function))
        # A slow item that this process computed instead would leave all helpers idle until it is finished.
        wait([helper.connection for helper in self._starting_helpers], self._last_work_seconds)

    def _collect_started_helpers(self) -> None:
        for helper in [helper for helper in self._starting_helpers if helper.has_event()]:
            self._starting_helpers.remove(helper)
            if helper.receive_event().type is EventType.READY:
                self._idle_helpers.append(helper)


def _create_single_threaded[Function](create_function: Callable[[], Function]) -> Function:
    os.environ["RAYON_NUM_THREADS"] = "1"
    return create_function()
