"""Run the per-file work of planning on the run's workers, if there is enough of it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import override

from shardmill.discover.task_mapper import TaskFunction, TaskMapper
from shardmill.errors import ShardmillError
from shardmill.garbage_collector import pause_garbage_collector
from shardmill.sizes import KiB
from shardmill.storage.urls import is_local
from shardmill.tasks.executors.auto_executor import SMALL_WORK_BYTES
from shardmill.tasks.executors.executor import Executor

MIN_DISTRIBUTED_FILE_COUNT = 32_768
"""One step for fewer files takes about as long as starting the workers."""
_WORK_BYTES_PER_FILE = 1 * KiB


class WorkerMapper(TaskMapper):
    """Runs tasks on an executor. The results and the error are those of `TaskMapper`.

    Args:
        executor: The run's executor.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._unchecked_paths: set[str] = set()

    @override
    def add_source_paths(self, paths: Iterable[str]) -> None:
        self._unchecked_paths.update(filter(is_local, paths))

    @override
    def run_tasks[Item, Result](
        self, function: TaskFunction[Item, Result], tasks: Sequence[Sequence[Item]], file_count: int
    ) -> Iterator[Iterable[Result]]:
        # Forked processes suffice, so a run that converts nothing starts no local Dask cluster.
        work_nbytes = min(file_count * _WORK_BYTES_PER_FILE, SMALL_WORK_BYTES)
        is_small = len(tasks) < 2 or file_count < MIN_DISTRIBUTED_FILE_COUNT
        if is_small or self._executor.get_parallelism(work_nbytes) < 2:
            yield from super().run_tasks(function, tasks, file_count)
            return
        self._executor.validate_paths_visible(sorted(self._unchecked_paths))
        self._unchecked_paths.clear()
        numbered_tasks = [_NumberedTask(index, items) for index, items in enumerate(tasks)]
        outcomes = self._executor.map_unordered(plan_files, numbered_tasks, function, work_nbytes=work_nbytes)
        outcome_by_index = {task.index: outcome for task, outcome in outcomes}
        for _, outcome in sorted(outcome_by_index.items()):
            if isinstance(outcome, ShardmillError):
                raise outcome
            yield outcome


class _NumberedTask[Item]:
    """Its text omits the items, whose access URLs and options may contain credentials."""

    def __init__(self, index: int, items: Sequence[Item]) -> None:
        self.index = index
        self.items = items

    def __repr__(self) -> str:
        return f"planning task {self.index}"


def plan_files[Item, Result](
    task: _NumberedTask[Item], function: TaskFunction[Item, Result]
) -> list[Result] | ShardmillError:
    """Run one task on a worker.

    Args:
        task: The items.
        function: Returns their results.

    Returns:
        The results. An error is returned too, so that the driver raises the first in task order.
    """
    try:
        with pause_garbage_collector():
            return list(function(task.items))
    except ShardmillError as error:
        return error
