"""A Dask cluster that the user provides: by address, as a client, or as a cluster class to start."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, override

lazy from distributed import Client

import shardmill
from shardmill.errors import UsageError
from shardmill.storage.urls import redact_text
from shardmill.tasks.executors.dask_cluster import WORKER_TIMEOUT, DaskCluster, wait_for_threads
from shardmill.tasks.executors.executor import ClusterError
lazy from shardmill.tasks.executors.release import SOURCE_DIGEST

CONNECT_TIMEOUT = 10
"""Seconds to wait for the scheduler to accept a connection."""

_WARN_AFTER_SECONDS = 2.0

type Scheduler = str | Client | Callable[[], Client]


@dataclass(frozen=True)
class ClusterSpec:
    """A Dask cluster to start.

    Attributes:
        class_path: The import path of its class.
        options: The keyword arguments of that class.
        worker_count: The number of workers to scale it to, or None for the class's default.
    """

    class_path: str
    options: Mapping[str, Any] = field(repr=False)
    worker_count: int | None


class RemoteDaskCluster(DaskCluster):
    """Connects to a cluster on first use, and checks that it runs this build of shardmill.

    Args:
        target: A scheduler's address, a cluster to start, a client, or a function that returns a client.
            Those clients stay open after `close`.
        warn: Receives a message if the cluster has no worker.
    """

    def __init__(self, target: Scheduler | ClusterSpec, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._target = target
        self._warn = warn

    @property
    @override
    def source_digest(self) -> str:
        """The digest of this process's code."""
        return SOURCE_DIGEST

    @override
    def connect(self, task_count: int) -> Client:
        """Return the client, once the cluster has a worker."""
        return self._get_client()

    @override
    def get_parallelism(self) -> int:
        """Return the current thread count, once the cluster has a worker."""
        return self.wait_for_workers()

    @override
    def wait_for_workers(self) -> int:
        """Wait for a worker, with a warning if that takes long."""
        return self._wait_for_threads(self._get_client())

    @override
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Look for each local path on each worker."""
        for path in filter(os.path.exists, paths):
            for worker_address, is_visible in self._get_client().run(os.path.exists, path).items():
                if not is_visible:
                    raise ClusterError(
                        f"The Dask worker at {worker_address} cannot access {path}. "
                        "Mount the directory at the same path on every worker, or use object storage."
                    )

    def _get_client(self) -> Client:
        if self._client is None:
            client = self._resolve_target()
            self._wait_for_threads(client)
            _validate_release(client)
            self._client = client
        return self._client

    def _resolve_target(self) -> Client:
        if isinstance(self._target, ClusterSpec):
            return self._open_client(self._start_cluster(self._target))
        if isinstance(self._target, str):
            return self._open_client(self._target)
        if isinstance(self._target, Client):
            return self._target
        return self._target()

    def _open_client(self, target: Any) -> Client:
        self._silence_loggers("distributed.client")
        try:
            client = Client(target, timeout=CONNECT_TIMEOUT, set_as_default=False)
        except (OSError, TypeError, ValueError) as error:
            raise ClusterError(
                f"Cannot reach the Dask scheduler at {target}: {redact_text(str(error))}. Check the address. "
                "For tls://, set DASK_DISTRIBUTED__COMM__TLS__CA_FILE, __CLIENT__CERT and __CLIENT__KEY."
            ) from None
        self._exit_stack.callback(client.close)
        return client

    def _start_cluster(self, spec: ClusterSpec) -> Any:
        try:
            cluster_class = pkgutil.resolve_name(spec.class_path)
        except (AttributeError, ImportError, ValueError) as error:
            raise UsageError(f'Cannot import the cluster class "{spec.class_path}": {error}') from None
        try:
            cluster = self._exit_stack.enter_context(cluster_class(**spec.options))
        except Exception as error:
            raise ClusterError(f"{spec.class_path} did not start: {redact_text(str(error))}") from error
        if spec.worker_count:
            cluster.scale(spec.worker_count)
        return cluster

    def _wait_for_threads(self, client: Client) -> int:
        has_requested_worker = has_warned = False

        def request_worker(elapsed_seconds: float) -> None:
            nonlocal has_requested_worker, has_warned
            if not has_requested_worker:  # An adaptive cluster starts a worker only for a pending task.
                self._exit_stack.callback(client.submit(os.getpid, pure=False).release)
                has_requested_worker = True
            if elapsed_seconds > _WARN_AFTER_SECONDS and not has_warned:
                self._warn(
                    f"The Dask cluster has no worker. Waiting for one, for up to {WORKER_TIMEOUT:.0f} s."
                )
                has_warned = True

        return wait_for_threads(client, request_worker)


def _validate_release(client: Client) -> None:
    """Dask unpickles tasks on the scheduler and the workers, so all of them must run this process's code."""
    digests = _resolve_on_nodes(client, "shardmill.tasks.executors.release:SOURCE_DIGEST")
    for node, digest in digests.items():
        if digest != SOURCE_DIGEST:
            version = _resolve_on_nodes(client, "shardmill:__version__").get(node)
            problem = f"runs another build, of shardmill {version}" if version else "does not have shardmill"
            raise ClusterError(
                f"In the Dask cluster, {node} {problem}. This process runs {shardmill.__version__}. "
                "Install the same build of shardmill[flows] on both, and restart them."
            )


def _resolve_on_nodes(client: Client, name: str) -> dict[str, str | None]:
    """Return the string `module:attribute` of each worker and the scheduler, or None where it is missing."""
    # A function of the standard library, which they can unpickle even without shardmill.
    values = client.run(pkgutil.resolve_name, name, on_error="return")
    try:
        values["the scheduler"] = client.run_on_scheduler(pkgutil.resolve_name, name)
    except AttributeError, ImportError:
        values["the scheduler"] = None
    return {node: value if isinstance(value, str) else None for node, value in values.items()}
