"""Show a run's stages as Prefect tasks, and their progress as an artifact.

There is one task per stage, not per shard: a Prefect task costs about thirty times as much as a Dask future.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, override

from prefect import get_run_logger, task
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.cache_policies import NO_CACHE

from shardmill.flows.logs import log_lines, warn_on_error
from shardmill.phrases import format_count
from shardmill.sizes import format_size
from shardmill.storage.file import StorageOptions
from shardmill.tasks.progress import Observer, Progress

UPDATE_INTERVAL_SECONDS = 2.0
LOG_INTERVAL_SECONDS = 30.0


@dataclass(frozen=True, repr=False)
class CliContext:
    """What the command line passes to a flow outside its parameters, which Prefect would store.

    Attributes:
        observer: The terminal's progress bar.
        options: fsspec's options for the dataset.
        source_options: fsspec's options for the sources.
    """

    observer: Observer = field(default_factory=Observer)
    options: StorageOptions | None = None
    source_options: StorageOptions | None = None


CLI_CONTEXT: ContextVar[CliContext | None] = ContextVar("cli_context", default=None)
"""No flow or task may refer to this directly: Prefect pickles the globals that their functions use."""


def get_cli_context() -> CliContext:
    """Return the command line's context, or an empty one for a run that was started otherwise."""
    return CLI_CONTEXT.get() or CliContext()


class PrefectObserver(Observer):
    """Reports to Prefect, and also to the terminal if the command line started the run."""

    def __init__(self) -> None:
        self._terminal = get_cli_context().observer
        self._artifact: _ProgressArtifact | None = None

    @override
    def run_stage[T](self, name: str, function: Callable[[], T]) -> T:
        """Run `function` in a new Prefect task."""
        results: list[T] = []  # Not returned through Prefect, which would traverse every object in it.

        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        def run_task() -> None:
            results.append(self.track_stage(name, function))

        run_task()
        return results[0]

    def track_stage[T](self, name: str, function: Callable[[], T]) -> T:
        """Run a stage in the current Prefect task, with its own progress artifact.

        Args:
            name: The stage's name.
            function: The stage's work.

        Returns:
            The result of `function`.
        """
        self._artifact = _ProgressArtifact()
        result = self._terminal.run_stage(name, function)
        self._artifact.flush()
        return result

    @override
    def warn(self, message: str) -> None:
        """Log a warning to the run."""
        get_run_logger().warning("%s", message)

    @override
    def report_progress(self, progress: Progress) -> None:
        """Update the terminal and the artifact."""
        self._terminal.report_progress(progress)
        if self._artifact is not None:
            self._artifact.update(progress)


class _ProgressArtifact:
    """One stage's progress artifact, which is created at the first update."""

    def __init__(self) -> None:
        self._artifact_id: Any = None
        self._progress: Progress | None = None
        self._next_flush_time = 0.0
        self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS

    def update(self, progress: Progress) -> None:
        self._progress = progress
        if time.monotonic() >= self._next_flush_time:
            self.flush()
        if time.monotonic() >= self._next_log_time:
            self._next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            log_lines([_format_progress(progress)])

    def flush(self) -> None:
        if self._progress is None:
            return
        percent = round(100 * self._progress.fraction, 1)
        description = _format_progress(self._progress)
        with warn_on_error("update the progress"):
            if self._artifact_id is None:
                self._artifact_id = create_progress_artifact(percent, description=description)
            else:
                update_progress_artifact(self._artifact_id, percent, description=description)
        self._next_flush_time = time.monotonic() + UPDATE_INTERVAL_SECONDS


def _format_progress(progress: Progress) -> str:
    row_count = format_count(progress.row_count, "row")
    return f"{progress.fraction:.0%} of {format_size(progress.total_bytes)}, {row_count}"
