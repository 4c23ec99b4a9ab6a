"""Retries and timeouts. Prefect's own flow retries would also repeat a run that failed on invalid data."""

import time
from collections.abc import Callable

from prefect import get_run_logger
from prefect.utilities.timeout import timeout
from pydantic import Field

from shardmill.durations import parse_duration
from shardmill.errors import DiskFullError, NotFoundError, ShardmillError, StorageError
from shardmill.flows.events import send_heartbeats
from shardmill.tasks.config.model import Duration, StrictModel
from shardmill.tasks.executors.executor import ClusterError, WorkerKilledError

_MAX_DELAY_SECONDS = 900


class TimedOutError(ShardmillError, TimeoutError):
    """A run exceeded its `timeout`. Prefect gives a run that raises this the state TimedOut."""


class _DeadlineError(TimeoutError):
    """Tells the run's deadline from a library's `TimeoutError`."""


def is_transient(error: object) -> bool:
    """Classify an error.

    Args:
        error: The exception of a failed attempt.

    Returns:
        Whether it is a storage or cluster error that a retry may resolve.
    """
    if isinstance(error, DiskFullError | NotFoundError | WorkerKilledError):
        return False
    return isinstance(error, ClusterError | StorageError)


class RetrySettings(StrictModel):
    """How a flow retries, and when it times out."""

    retries: int = Field(
        default=0, ge=0, le=100, description="The number of retries after a storage or cluster error."
    )
    retry_delay: Duration = Field(
        default="30s", description="The delay before the first retry. It doubles for each further one."
    )
    timeout: Duration | None = Field(
        default=None, description="The maximum duration of a run, including its retries, such as 6h."
    )

    def run_with_retries[T](self, function: Callable[[], T]) -> T:
        """Call a function until it succeeds, while sending the flow run's heartbeats.

        Args:
            function: One attempt. It is called again only after a transient error.

        Returns:
            The result of the successful attempt.

        Raises:
            TimedOutError: The attempts took longer than `timeout`.
        """
        timeout_seconds = parse_duration(self.timeout or "0", "timeout")
        try:
            with send_heartbeats(), timeout(timeout_seconds or None, _DeadlineError):
                return self._retry_transient_errors(function)
        except _DeadlineError:
            raise TimedOutError(
                f"The run exceeded its timeout of {self.timeout}. The next run reuses the converted shards. "
                "Increase `timeout` if the work needs more time."
            ) from None

    def _retry_transient_errors[T](self, function: Callable[[], T]) -> T:
        delay = parse_duration(self.retry_delay, "retry_delay")
        for retry_number in range(1, self.retries + 1):
            try:
                return function()
            except ShardmillError as error:
                if not is_transient(error):
                    raise
                get_run_logger().warning(
                    "Retry %d of %d in %g s, after: %s", retry_number, self.retries, delay, error
                )
            time.sleep(delay)
            delay = max(delay, min(2 * delay, _MAX_DELAY_SECONDS))
        return function()
