"""The executor that entry points create, and the only code that decides where tasks run."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, override

from shardmill.processes.cgroups import count_usable_cores
from shardmill.processes.fork_server import ForkServer
from shardmill.sizes import MiB
from shardmill.tasks.executors.dask_cluster import DaskCluster
from shardmill.tasks.executors.dask_executor import DaskExecutor
from shardmill.tasks.executors.executor import Executor, ItemSplitter, ProgressCallback
from shardmill.tasks.executors.local_cluster import LocalDaskCluster
from shardmill.tasks.executors.prestart import acquire_fork_server
from shardmill.tasks.executors.process_executor import ProcessExecutor
from shardmill.tasks.executors.remote_cluster import ClusterSpec, RemoteDaskCluster, Scheduler
from shardmill.tasks.progress import Observer

SMALL_WORK_BYTES = 256 * MiB
"""One core processes this many bytes in about the time that a local Dask cluster takes to start."""


class AutoExecutor(Executor):
    """Runs tasks on the user's Dask cluster if there is one, and otherwise on this machine.

    All local workers fork from one server. Nothing is started, and Dask is not imported, until it is needed.
    Leaving a `with` block calls `close`.

    Args:
        workers: The maximum number of local workers, by default one for each core. With `cluster_class`, the
            number of workers to scale to.
        scheduler: The address of a running Dask scheduler, a `distributed.Client`, or a function that
            returns a client on first use. Such a client is never closed.
        cluster_class: The import path of a Dask cluster class to start, if there is no `scheduler`.
        cluster_options: The keyword arguments of `cluster_class`.
        observer: Receives a warning if the cluster has no worker.
        uses_local_cluster: Whether local work above `SMALL_WORK_BYTES` runs on a Dask cluster, as that of
            flows does. Otherwise all local work runs on a `ProcessExecutor`, which starts a second sooner.
        runs_user_code: Whether a task may call a user's function. If not, local processes start sooner.
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: Scheduler | None = None,
        cluster_class: str | None = None,
        cluster_options: Mapping[str, Any] | None = None,
        observer: Observer | None = None,
        uses_local_cluster: bool = False,
        runs_user_code: bool = True,
    ) -> None:
        warn = (observer or Observer()).warn
        self._fork_server: ForkServer | None = None
        self._process_executor: ProcessExecutor | None = None
        self._max_process_work_nbytes = SMALL_WORK_BYTES if uses_local_cluster else math.inf
        self._cluster: DaskCluster
        if scheduler:
            self._cluster = RemoteDaskCluster(scheduler, warn)
        elif cluster_class:
            spec = ClusterSpec(cluster_class, cluster_options or {}, workers)
            self._cluster = RemoteDaskCluster(spec, warn)
        else:
            max_worker_count = workers or count_usable_cores()
            self._cluster = LocalDaskCluster(self._get_fork_server, max_worker_count)
            self._process_executor = ProcessExecutor(self._get_fork_server, max_worker_count, runs_user_code)
        self._dask_executor = DaskExecutor(self._cluster)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop everything that was started. The next use starts it again."""
        try:
            self._cluster.close()
        finally:
            if self._fork_server:
                self._fork_server.close()
                self._fork_server = None

    @override
    def map_unordered[Item, Result](
        self,
        function: Callable[..., Result],
        items: Iterable[Item],
        *shared: Any,
        work_nbytes: float = math.inf,
        split_item: ItemSplitter[Item] | None = None,
        on_progress: ProgressCallback[Item] | None = None,
    ) -> Iterator[tuple[Item, Result]]:
        """Run the tasks on the executor that suits `work_nbytes`."""
        return self._select_executor(work_nbytes).map_unordered(
            function, items, *shared, work_nbytes=work_nbytes, split_item=split_item, on_progress=on_progress
        )

    @override
    def get_parallelism(self, work_nbytes: float) -> int:
        """Return the parallelism of the executor that suits `work_nbytes`."""
        return self._select_executor(work_nbytes).get_parallelism(work_nbytes)

    @override
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Check `paths` on the workers of the user's cluster, if there is one."""
        self._dask_executor.validate_paths_visible(paths)

    def _select_executor(self, work_nbytes: float) -> Executor:
        if self._process_executor and work_nbytes <= self._max_process_work_nbytes:
            return self._process_executor
        return self._dask_executor

    def _get_fork_server(self) -> ForkServer:
        if self._fork_server is None:
            self._fork_server = acquire_fork_server()
        return self._fork_server
