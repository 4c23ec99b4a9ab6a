"""An executor of forked processes. It starts in milliseconds, and does not import Dask."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from multiprocessing.connection import wait
from typing import Any, override

from shardmill.processes.fork_server import ForkServer
from shardmill.processes.hidden_modules import disable_pandas_detection
from shardmill.sizes import MiB
from shardmill.tasks.executors.executor import Executor, ItemSplitter, ProgressCallback, assign_core_share
from shardmill.tasks.executors.scheduling import POLL_SECONDS, WorkerCrash, run_tasks, validate_failed_starts
from shardmill.tasks.executors.worker_process import EventType, WorkerProcess

_BYTES_PER_WORKER = 8 * MiB
"""The amount of work that justifies forking one more worker."""


class ProcessExecutor(Executor):
    """Forks workers for each `map_unordered` call, and terminates them when its iterator ends.

    Args:
        get_fork_server: Returns the server to fork from. It is not called until there is a task.
        max_worker_count: The maximum number of processes for one call.
        runs_user_code: Whether a task may call a user's function. If not, the workers start sooner.
    """

    def __init__(
        self, get_fork_server: Callable[[], ForkServer], max_worker_count: int, runs_user_code: bool = True
    ) -> None:
        self._get_fork_server = get_fork_server
        self._max_worker_count = max_worker_count
        self._runs_user_code = runs_user_code

    @override
    def map_unordered[Item, Result](
        self,
        function: Callable[..., Result],
        items: Iterable[Item],
        *shared: Any,
        work_nbytes: float = math.inf,
        split_item: ItemSplitter[Item] | None = None,
        on_progress: ProgressCallback[Item] | None = None,
    ) -> Iterator[tuple[Item, Result]]:
        """Run the tasks on up to `get_parallelism(work_nbytes)` processes."""
        parallelism = self.get_parallelism(work_nbytes)
        iterator = iter(items)
        first_items = list(islice(iterator, parallelism))
        create_function = partial(
            _prepare_worker, function, shared, len(first_items), parallelism, self._runs_user_code
        )
        pool = _ProcessPool(
            lambda: WorkerProcess(self._get_fork_server(), create_function), parallelism, on_progress
        )
        yield from run_tasks(pool, chain(first_items, iterator), split_item)

    @override
    def get_parallelism(self, work_nbytes: float) -> int:
        """Return a process count that grows with `work_nbytes`, up to `max_worker_count`."""
        return int(min(1 + work_nbytes / _BYTES_PER_WORKER, self._max_worker_count))

    @override
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Accept all paths, since the workers run on this machine."""


def _prepare_worker(
    function: Callable[..., Any],
    shared: tuple[Any, ...],
    worker_count: int,
    max_worker_count: int,
    runs_user_code: bool,
) -> Callable[[Any], Any]:
    assign_core_share(worker_count, max_worker_count)
    if not runs_user_code:
        disable_pandas_detection()
    return lambda item: function(item, *shared)


class _ProcessPool[Item]:
    """A `TaskPool` in which each worker has one item at a time, so that neither side blocks on a write."""

    def __init__(
        self,
        start_worker: Callable[[], WorkerProcess],
        worker_count: int,
        on_progress: ProgressCallback[Item] | None,
    ) -> None:
        self._start_worker = start_worker
        self._worker_count = worker_count
        self._on_progress = on_progress
        self._idle_workers: list[WorkerProcess] = []
        self._items_by_worker: dict[WorkerProcess, Item] = {}
        self._failed_start_count = 0

    @property
    def pending_count(self) -> int:
        return len(self._items_by_worker)

    def get_capacity(self) -> int:
        return self._worker_count

    def submit(self, item: Item) -> None:
        worker = self._acquire_worker()
        self._items_by_worker[worker] = item
        if worker.is_ready:
            worker.send_item(item)

    def collect(self) -> list[tuple[Item, Any]]:
        outcomes: list[tuple[Item, Any]] = []
        while not outcomes:
            workers = list(self._items_by_worker)
            readable = wait([worker.connection for worker in workers], POLL_SECONDS)
            for worker in workers:
                if worker.connection in readable:
                    self._handle_event(worker, outcomes)
        return outcomes

    def close(self) -> None:
        for worker in [*self._idle_workers, *self._items_by_worker]:
            worker.close()

    def _acquire_worker(self) -> WorkerProcess:
        while self._idle_workers:
            worker = self._idle_workers.pop()
            if not worker.has_event():
                return worker
            worker.close()  # It died while idle, which must not count against the next item.
        return self._start_worker()

    def _handle_event(self, worker: WorkerProcess, outcomes: list[tuple[Item, Any]]) -> None:
        item = self._items_by_worker[worker]
        event = worker.receive_event()
        match event.type:
            case EventType.READY:
                self._failed_start_count = 0
                worker.send_item(item)
            case EventType.PROGRESS:
                if self._on_progress:
                    self._on_progress(item, event.value)
            case EventType.RESULT:
                del self._items_by_worker[worker]
                self._idle_workers.append(worker)
                outcomes.append((item, event.value))
            case EventType.ERROR:
                raise event.value
            case EventType.EXITED:
                del self._items_by_worker[worker]
                worker.close()
                if worker.is_ready:
                    outcomes.append((item, WorkerCrash()))
                else:
                    self._failed_start_count += 1
                    validate_failed_starts(self._failed_start_count, self._worker_count)
                    self.submit(item)
