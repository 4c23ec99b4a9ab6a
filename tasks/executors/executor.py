"""The interface between the stages and their workers.

A stage receives an `Executor`, and knows nothing of its implementation. Entry points create an
`AutoExecutor`, which chooses between `ProcessExecutor` and `DaskExecutor`.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from shardmill.errors import ShardmillError
from shardmill.phrases import format_list
from shardmill.processes.cgroups import count_usable_cores

type ItemSplitter[Item] = Callable[[Item], Iterable[Item]]
type ProgressCallback[Item] = Callable[[Item, Any], None]

_thread_state = threading.local()
_worker_core_count = 1


class ClusterError(ShardmillError):
    """The workers cannot run the tasks, for a reason other than an error in a task's function."""


class WorkerKilledError(ClusterError):
    """Some items repeatedly crashed their workers.

    Args:
        items: Those items, which the attribute `items` also holds.
    """

    def __init__(self, items: list[Any]) -> None:
        super().__init__(
            f"Workers repeatedly crashed or ran out of memory on {format_list(map(str, items))}. "
            "Lower `workers`, so that each has more memory."
        )
        self.items = items


class Executor(Protocol):
    """Runs a function over many items on workers. A *task* is one call of the function."""

    def map_unordered[Item, Result](
        self,
        function: Callable[..., Result],
        items: Iterable[Item],
        *shared: Any,
        work_nbytes: float = math.inf,
        split_item: ItemSplitter[Item] | None = None,
        on_progress: ProgressCallback[Item] | None = None,
    ) -> Iterator[tuple[Item, Result]]:
        """Call `function(item, *shared)` for each item, and stream the results.

        Only a few items and results for each worker are held at a time, apart from the items that were
        running when a worker crashed. Those run again, so `function` must be safe to repeat. Closing the
        iterator cancels the tasks that have not started.

        Args:
            function: A named function. It, its arguments and its results must be picklable.
            items: Consumed lazily, in the caller's thread. If it is empty, no worker starts.
            *shared: Further arguments of every call.
            work_nbytes: An estimate of the bytes that all tasks process. Omit it if the duration does not
                follow from the size.
            split_item: Partitions an item whose worker crashed into smaller items, which replace it.
            on_progress: Called in the caller's thread with a running item, and a value that its task passed
                to `report_progress`. Values may be dropped.

        Yields:
            Each item with its result, in completion order.

        Raises:
            WorkerKilledError: After all other results, if some items crash workers even when run alone.
            ClusterError: If the workers cannot be started or reached, or run another build of shardmill.
            Exception: The first error that `function` raises.
        """

    def get_parallelism(self, work_nbytes: float) -> int:
        """Return how many tasks run concurrently, and so the minimum number of items to partition work into.

        Args:
            work_nbytes: The value that will be passed to `map_unordered`.

        Raises:
            ClusterError: If the workers cannot be reached.
        """

    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Check that the workers share this process's file system.

        Args:
            paths: Paths or URLs. Those that do not exist locally are ignored.

        Raises:
            ClusterError: If one of `paths` does not exist on some worker.
        """


def report_progress(value: Any) -> None:
    """Send `value` to the `on_progress` of the task that runs in this thread. Without one, do nothing.

    Args:
        value: A small value made of numbers, strings and tuples.
    """
    send_progress = getattr(_thread_state, "send_progress", None)
    if send_progress:
        send_progress(value)


@contextmanager
def redirect_progress(send_progress: Callable[[Any], None] | None) -> Iterator[None]:
    """Redirect this thread's `report_progress` calls. Executors wrap each task in this.

    Args:
        send_progress: Receives each value, or None to drop them.
    """
    _thread_state.send_progress = send_progress
    try:
        yield
    finally:
        _thread_state.send_progress = None


def get_worker_core_count() -> int:
    """Return how many cores a task may use. It exceeds 1 if this machine has more cores than tasks."""
    return _worker_core_count


def set_worker_core_count(core_count: int) -> None:
    """Set the result of `get_worker_core_count` in this process.

    Args:
        core_count: At least 1.
    """
    global _worker_core_count
    _worker_core_count = core_count


def assign_core_share(worker_count: int, max_worker_count: int) -> None:
    """Give this process its share of the machine's cores, for its tasks and the thread pools of libraries.

    Args:
        worker_count: The number of local workers, including this process.
        max_worker_count: The number of cores that their tasks may use together.
    """
    set_worker_core_count(max(1, max_worker_count // worker_count))
    library_thread_count = max(1, count_usable_cores() // worker_count)
    for name in ("OMP_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ.setdefault(name, str(library_thread_count))
