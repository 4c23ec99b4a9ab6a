"""Where the tasks of a counting scan run. The base class runs them in this process."""

import logging
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

_PROGRESS_INTERVAL_SECONDS = 10.0

_log = logging.getLogger("shardmill")


@dataclass(frozen=True)
class CountJob:
    """Independent tasks that are deterministic, so that any process may run one, and may run it again."""

    key: str
    """A digest of everything that determines the tasks and their results."""
    description: str
    """The activity, for progress messages."""
    scanner: Any
    """The argument of every task: a `BlockScanner`."""
    tasks: Sequence[Callable[[Any], bytes]]
    """They are picklable, and their results are never empty."""


class CountRunner:
    """Runs each task in this process."""

    def get_parallelism(self) -> int:
        """Return how many tasks can run concurrently."""
        return 1

    def run_job(self, job: CountJob) -> Generator[tuple[int, bytes]]:
        """Run all tasks of a job.

        Args:
            job: The tasks, and their argument.

        Yields:
            The index and the result of each task, in any order.
        """
        progress = ProgressLogger(job)
        for index, task in enumerate(job.tasks):
            yield index, task(job.scanner)
            progress.report_completed(index + 1)


class ProgressLogger:
    """Logs the progress of a job at intervals, so a short job logs nothing.

    Args:
        job: Provides the description and the number of tasks.
    """

    def __init__(self, job: CountJob) -> None:
        self._job = job
        self._start_time = self._report_time = time.monotonic()

    def report_completed(self, task_count: int) -> None:
        """Log a line if the interval has elapsed.

        Args:
            task_count: The number of tasks that have completed.
        """
        now, total_count = time.monotonic(), len(self._job.tasks)
        if now - self._report_time < _PROGRESS_INTERVAL_SECONDS:
            return
        self._report_time = now
        # Python's default configuration shows no lower level.
        _log.warning(
            "%s: %d of %d tasks after %.0f s.",
            self._job.description,
            task_count,
            total_count,
            now - self._start_time,
        )
