"""What `DaskExecutor` needs of a cluster, and the code that local and remote clusters share."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module

lazy from distributed import Client

from shardmill.tasks.executors.executor import ClusterError

WORKER_TIMEOUT = 600.0
"""Seconds to wait while a cluster has no worker. Provisioning a node can take minutes."""

_WORKER_POLL_SECONDS = 0.02


class DaskCluster(ABC):
    """A cluster that is started or contacted on first use. Constructing one does not import Dask."""

    def __init__(self) -> None:
        self._client: Client | None = None
        self._exit_stack = ExitStack()

    @property
    def source_digest(self) -> str | None:
        """The `SOURCE_DIGEST` that each task compares with its worker's, or None if they cannot differ."""
        return None

    @abstractmethod
    def connect(self, task_count: int) -> Client:
        """Return the cluster's client.

        Args:
            task_count: The number of tasks that are ready to run, up to `get_parallelism()`.

        Raises:
            ClusterError: If the cluster cannot be started or reached, or runs another build of shardmill.
        """

    @abstractmethod
    def get_parallelism(self) -> int:
        """Return how many tasks the cluster can run concurrently."""

    @abstractmethod
    def wait_for_workers(self) -> int:
        """Wait until the connected cluster has a worker.

        Returns:
            Its thread count.

        Raises:
            ClusterError: If the scheduler does not respond, or has no worker for `WORKER_TIMEOUT` seconds.
        """

    @abstractmethod
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Check that the workers share this process's file system.

        Args:
            paths: Paths or URLs. Those that do not exist locally are ignored.

        Raises:
            ClusterError: If one of `paths` does not exist on some worker.
        """

    def close(self) -> None:
        """Stop everything that this object started. The next use starts it again."""
        self._client = None
        self._exit_stack.close()

    def _silence_loggers(self, *names: str) -> None:
        """Disable loggers until `close`. Dask logs each lost worker at length, and our errors cover that."""
        import_module("distributed")  # The import sets the levels, so it must come first.
        for logger in map(logging.getLogger, names):
            self._exit_stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)


def wait_for_threads(client: Client, on_no_worker: Callable[[float], None]) -> int:
    """Wait until a cluster has a worker.

    Args:
        client: The cluster's client.
        on_no_worker: Called with the elapsed seconds after each poll that finds no worker.

    Returns:
        Its thread count.

    Raises:
        ClusterError: If the scheduler does not respond, or has no worker for `WORKER_TIMEOUT` seconds.
    """
    start_time = time.monotonic()
    while time.monotonic() - start_time < WORKER_TIMEOUT:
        try:
            thread_count = int(sum(client.nthreads().values()))
        except (OSError, RuntimeError) as error:
            raise ClusterError(f"The Dask scheduler stopped responding: {error}") from None
        if thread_count:
            return thread_count
        on_no_worker(time.monotonic() - start_time)
        time.sleep(_WORKER_POLL_SECONDS)
    raise ClusterError(
        f"The Dask cluster has had no worker for {WORKER_TIMEOUT:.0f} s. "
        "Start workers with `dask worker`, and run again: converted sources are reused."
    )
