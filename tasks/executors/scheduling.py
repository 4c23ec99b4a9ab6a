"""The scheduling that all executors share: a bounded number of tasks in flight, and recovery from crashes.

A crash does not identify its cause: Dask fails every task that the worker held, and one task's memory use can
get another's worker killed. So an item whose worker crashed is split if possible. Otherwise it is a
*suspect*, and is reported only if it also crashes workers while no other task runs.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

from shardmill.tasks.executors.executor import ClusterError, ItemSplitter, WorkerKilledError

MAX_CRASH_COUNT = 3
"""The number of workers that a suspect may crash while it runs alone."""

POLL_SECONDS = 0.2
"""The longest blocking wait. Prefect can cancel a thread only between waits."""

_MAX_FAILED_STARTS_PER_WORKER = 5


@dataclass(frozen=True)
class WorkerCrash:
    """The outcome of a task whose worker died.

    Attributes:
        count: The number of workers that died with the task, since Dask may retry it by itself.
    """

    count: int = 1


class TaskPool[Item](Protocol):
    """The tasks of one `map_unordered` call, on one type of worker."""

    @property
    def pending_count(self) -> int:
        """The number of items that were submitted and not yet collected."""

    def get_capacity(self) -> int:
        """Return the maximum `pending_count`, which is at least 1."""

    def submit(self, item: Item) -> None:
        """Start a task.

        Args:
            item: The first argument of the pool's function.
        """

    def collect(self) -> list[tuple[Item, Any]]:
        """Wait for at least one pending item.

        Returns:
            Each finished item, with its result or a `WorkerCrash`.

        Raises:
            Exception: The error of a task.
        """

    def close(self) -> None:
        """Cancel the pending tasks."""


def run_tasks[Item](
    pool: TaskPool[Item], items: Iterable[Item], split_item: ItemSplitter[Item] | None
) -> Iterator[tuple[Item, Any]]:
    """Implement `Executor.map_unordered` on a pool.

    Args:
        pool: Runs the tasks. It is closed when the iterator ends.
        items: Consumed lazily.
        split_item: Partitions an item whose worker crashed.

    Yields:
        Each item with its result, in completion order.

    Raises:
        WorkerKilledError: If some items crash `MAX_CRASH_COUNT` workers while they run alone.
    """
    suspects: list[Item] = []
    with closing(pool):
        yield from _run_concurrently(pool, iter(items), split_item, suspects)
        yield from _run_isolated(pool, suspects)


def validate_failed_starts(failed_start_count: int, worker_count: int) -> None:
    """Stop replacing local workers that always exit during start-up.

    Args:
        failed_start_count: The number of consecutive failed starts.
        worker_count: The number of workers that should be running.

    Raises:
        ClusterError: If there are too many failed starts for each worker.
    """
    if failed_start_count > _MAX_FAILED_STARTS_PER_WORKER * worker_count:
        raise ClusterError(
            f"{failed_start_count} worker processes exited during start-up. See their output above."
        )


def _run_concurrently[Item](
    pool: TaskPool[Item], items: Iterator[Item], split_item: ItemSplitter[Item] | None, suspects: list[Item]
) -> Iterator[tuple[Item, Any]]:
    queue: deque[Item] = deque()

    def fill_pool() -> None:
        while pool.pending_count == 0 or pool.pending_count < pool.get_capacity():
            if not queue:
                queue.extend(islice(items, 1))
            if not queue:
                return
            pool.submit(queue.popleft())

    fill_pool()
    while pool.pending_count:
        results = []
        for item, outcome in pool.collect():
            if not isinstance(outcome, WorkerCrash):
                results.append((item, outcome))
                continue
            parts = list(split_item(item)) if split_item else [item]
            if len(parts) > 1:
                queue.extend(parts)
            else:
                suspects.append(item)
        fill_pool()  # First, so that the workers are busy while the caller handles the results.
        yield from results


def _run_isolated[Item](pool: TaskPool[Item], suspects: list[Item]) -> Iterator[tuple[Item, Any]]:
    failed_items = []
    for item in suspects:
        crash_count = 0
        while crash_count < MAX_CRASH_COUNT:
            pool.submit(item)
            [(_, outcome)] = pool.collect()
            if not isinstance(outcome, WorkerCrash):
                yield item, outcome
                break
            crash_count += outcome.count
        else:
            failed_items.append(item)
    if failed_items:
        raise WorkerKilledError(failed_items)
