"""The progress bar of a run. It is drawn on standard error, and only if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import override

lazy import rich.progress
lazy from rich import progress
lazy from rich.console import Console

from shardmill.sizes import format_size
from shardmill.tasks.progress import Observer, Progress


@contextmanager
def show_progress_bar() -> Iterator[Observer]:
    """Yield an observer that draws a progress bar, or only logs warnings if there is no terminal."""
    if not sys.stderr.isatty():
        yield Observer()
        return

    with progress.Progress(
        "{task.description:8}",
        progress.BarColumn(bar_width=20),
        "{task.fields[counts]}",
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as display:
        yield _ProgressBar(display)


class _ProgressBar(Observer):
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._task_id = display.add_task("plan", total=None, counts="")

    @override
    def run_stage[T](self, name: str, function: Callable[[], T]) -> T:
        self._display.update(self._task_id, description=name, refresh=True)
        return function()

    @override
    def report_progress(self, progress: Progress) -> None:
        counts = (
            f"{format_size(progress.completed_bytes)} of {format_size(progress.total_bytes)}, "
            f"{progress.row_count:,} rows, "
            f"{progress.completed_shards:,}/{progress.total_shards:,} shards"
        )
        self._display.update(self._task_id, total=1, completed=progress.fraction, counts=counts)
