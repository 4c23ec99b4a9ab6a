"""The interface through which a run reports stages and progress, to a terminal or to Prefect."""

import logging
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """The progress of a conversion, or of a verification, which counts chunks instead of shards.

    Attributes:
        completed_bytes: The stored size of the input that has been read.
        total_bytes: The stored size of all input.
        row_count: The number of rows that have been read.
        completed_shards: The number of finished shards.
        total_shards: The number of shards in the stage.
    """

    completed_bytes: int
    total_bytes: int
    row_count: int
    completed_shards: int
    total_shards: int

    @property
    def fraction(self) -> float:
        """The completed fraction: of the bytes if their total is known, and otherwise of the shards."""
        if self.total_bytes:
            return min(1.0, self.completed_bytes / self.total_bytes)
        return self.completed_shards / self.total_shards if self.total_shards else 1.0


class Observer:
    """Receives the events of a run. This base class only logs warnings."""

    def run_stage[T](self, name: str, function: Callable[[], T]) -> T:
        """Run a stage. All stages repeat after a conflict with a concurrent writer.

        Args:
            name: "plan", "convert", "deduplicate", "validate", "commit" or "verify".
            function: The stage.

        Returns:
            The result of `function`.
        """
        return function()

    def warn(self, message: str) -> None:
        """Report a problem that does not fail the run, such as a wait for workers.

        Args:
            message: The warning.
        """
        logging.getLogger("shardmill").warning("%s", message)

    def report_progress(self, progress: Progress) -> None:
        """Receive an update, a few times a second, on the thread that runs the stage.

        Args:
            progress: The totals so far.
        """
