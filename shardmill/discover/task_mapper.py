"""Partition the per-file work of discovery and planning into tasks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from shardmill.offsets import group_by_size

FILES_PER_TASK = 4096

type TaskFunction[Item, Result] = Callable[[Sequence[Item]], Iterable[Result]]


class TaskMapper:
    """Runs tasks in this process. A subclass overrides `run_tasks` to run them on workers."""

    def map_items[Item, Result](
        self, function: TaskFunction[Item, Result], items: Sequence[Item], file_counts: Sequence[int]
    ) -> list[Result]:
        """Apply a function to consecutive groups of items, of about `FILES_PER_TASK` files each.

        Args:
            function: Returns the results of one group. It, the items and the results must be picklable.
            items: The items.
            file_counts: The number of files that each item represents, or an estimate.

        Returns:
            The concatenated results, in the order of `items`.
        """
        tasks = [items[group.start : group.stop] for group in group_by_size(file_counts, FILES_PER_TASK)]
        return list(chain.from_iterable(self.run_tasks(function, tasks, sum(file_counts))))

    def add_source_paths(self, paths: Iterable[str]) -> None:
        """Declare the directories that later tasks read. This process can access them, so it does nothing.

        Args:
            paths: Paths or URLs.
        """

    def run_tasks[Item, Result](
        self, function: TaskFunction[Item, Result], tasks: Sequence[Sequence[Item]], file_count: int
    ) -> Iterator[Iterable[Result]]:
        """Call a function once for each task.

        Args:
            function: The function.
            tasks: Its arguments.
            file_count: The number of files in all tasks.

        Returns:
            The results in the order of `tasks`. The iterator raises the error of the first task that fails.
        """
        return map(function, tasks)
