"""A Dask cluster on this machine: the scheduler in this process, and one process for each worker.

Dask's own worker processes import the user's main script again, which needs a `__main__` guard, and they
start only once the scheduler is up. These are forked by a `ForkServer` instead, which starts first.
"""

import tempfile
from collections.abc import Callable, Iterable
from typing import Any, override

lazy import dask.config
lazy from distributed import Client, LocalCluster, Security

from shardmill.processes.fork_server import ForkServer, Worker
from shardmill.tasks.executors.dask_cluster import DaskCluster, wait_for_threads
from shardmill.tasks.executors.scheduling import validate_failed_starts

_WORKER_MODULE = "shardmill.tasks.executors.dask_worker"
_LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

_DASK_CONFIG = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.allowed-failures": 0,  # `run_tasks` decides what to retry.
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.scheduler.worker-ttl": None,  # A dead worker's connection closes. A silent one is busy.
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


class LocalDaskCluster(DaskCluster):
    """Forks single-threaded Dask workers as tasks require them, and replaces those that die.

    Args:
        get_fork_server: Returns the server to fork from. Closing a started cluster closes that server.
        max_worker_count: The maximum number of workers, and of the cores that they keep busy apart from the
            threads of libraries.
    """

    def __init__(self, get_fork_server: Callable[[], ForkServer], max_worker_count: int) -> None:
        super().__init__()
        self._get_fork_server = get_fork_server
        self._max_worker_count = max_worker_count
        self._workers: list[Worker] = []
        self._worker_arguments: tuple[Any, ...] = ()
        self._scratch_directory: str | None = None

    @override
    def connect(self, task_count: int) -> Client:
        """Start the cluster if necessary, and scale it up to `task_count` workers."""
        if self._client is None:
            self._client = self._start(task_count)
        self._scale_up(task_count)
        return self._client

    @override
    def get_parallelism(self) -> int:
        """Return the maximum number of workers."""
        return self._max_worker_count

    @override
    def wait_for_workers(self) -> int:
        """Replace dead workers, and wait for one. The result includes those that are still starting."""
        assert self._client is not None
        failed_start_count = 0

        def replace_failed_workers(elapsed_seconds: float) -> None:
            nonlocal failed_start_count
            failed_start_count += self._replace_dead_workers()
            validate_failed_starts(failed_start_count, len(self._workers))

        self._replace_dead_workers()
        wait_for_threads(self._client, replace_failed_workers)
        return len(self._workers)

    @override
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Accept all paths, since the workers run on this machine."""

    def _start(self, worker_count: int) -> Client:
        fork_server = self._get_fork_server()
        # Forked before the scheduler starts, so that both sides import Dask concurrently.
        self._workers = [fork_server.fork(_WORKER_MODULE) for _ in range(worker_count)]
        scratch_directory = tempfile.TemporaryDirectory(prefix="shardmill-")
        self._scratch_directory = self._exit_stack.enter_context(scratch_directory)
        try:
            client, worker_options = self._start_scheduler()
        finally:
            # Workers are killed first on exit: the scheduler would wait for them, and they use the directory.
            self._exit_stack.callback(fork_server.close)
        self._worker_arguments = (worker_count, self._max_worker_count, _DASK_CONFIG, worker_options)
        for worker in self._workers:
            self._start_worker(worker)
        return client

    def _start_scheduler(self) -> tuple[Client, dict[str, Any]]:
        """Return the scheduler's client, and the options with which a worker joins it."""
        self._silence_loggers("distributed", "distributed.client")
        # Without a private key, the scheduler would run code for any user of this machine.
        connection_options = {"security": Security.temporary(), **_LOOPBACK_OPTIONS}
        with dask.config.set(_DASK_CONFIG):
            cluster = LocalCluster(
                n_workers=0, scheduler_kwargs={"dashboard": False}, silence_logs=False, **connection_options
            )
        self._exit_stack.enter_context(cluster)
        client = Client(cluster, set_as_default=False)
        self._exit_stack.callback(client.close)
        worker_options = {
            "scheduler_ip": cluster.scheduler_address,
            "local_directory": self._scratch_directory,
            **connection_options,
        }
        return client, worker_options

    def _start_worker(self, worker: Worker) -> None:
        worker.start(*self._worker_arguments, scratch_directory=self._scratch_directory)

    def _scale_up(self, worker_count: int) -> None:
        while len(self._workers) < worker_count:
            worker = self._get_fork_server().fork(_WORKER_MODULE)
            self._workers.append(worker)
            self._start_worker(worker)

    def _replace_dead_workers(self) -> int:
        """Return the number of workers that were replaced."""
        worker_count = len(self._workers)
        dead_workers = [worker for worker in self._workers if worker.has_exited()]
        for worker in dead_workers:
            self._workers.remove(worker)
            worker.close()
        self._scale_up(worker_count)
        return len(dead_workers)
