"""An executor of plain Dask futures, on a local or a remote cluster."""

import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, override

lazy from distributed import Client, Future, KilledWorker, get_worker

from shardmill.tasks.executors.dask_cluster import DaskCluster
from shardmill.tasks.executors.executor import (
    ClusterError,
    Executor,
    ItemSplitter,
    ProgressCallback,
    redirect_progress,
)
from shardmill.tasks.executors.scheduling import POLL_SECONDS, WorkerCrash, run_tasks
lazy from shardmill.tasks.executors.release import SOURCE_DIGEST

_TASKS_PER_THREAD = 2
"""One task runs while the next one is transferred."""

_MAX_RESUBMIT_COUNT = 3
"""How often an item is submitted again after the client has lost its connection to the scheduler."""

type _Future = Future[Any]
"""An alias is evaluated lazily. As a dataclass's annotation, `Future` itself would import Dask."""


class DaskExecutor(Executor):
    """Submits a future for each item.

    Args:
        cluster: The cluster to use. The caller closes it.
    """

    def __init__(self, cluster: DaskCluster) -> None:
        self._cluster = cluster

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
        """Run the tasks on the cluster, which is not started or contacted until there is an item."""
        iterator = iter(items)
        first_items = list(islice(iterator, 1))
        if not first_items:
            return
        first_items += islice(iterator, self._cluster.get_parallelism() - 1)
        client = self._cluster.connect(task_count=len(first_items))
        pool = _FuturePool(self._cluster, client, function, shared, on_progress)
        yield from run_tasks(pool, chain(first_items, iterator), split_item)

    @override
    def get_parallelism(self, work_nbytes: float) -> int:
        """Return the cluster's thread count."""
        return self._cluster.get_parallelism()

    @override
    def validate_paths_visible(self, paths: Iterable[str]) -> None:
        """Check `paths` on each of the cluster's workers."""
        self._cluster.validate_paths_visible(paths)


@dataclass(frozen=True, repr=False, eq=False)
class _Task:
    """One call. Dask neither traverses nor logs its arguments, which may hold credentials."""

    key: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    progress_topic: str | None
    source_digest: str | None

    def __call__(self) -> Any:
        # This worker may have joined after the check of the whole cluster.
        if self.source_digest and self.source_digest != SOURCE_DIGEST:
            raise ClusterError(
                f"The Dask worker at {get_worker().address} runs another build of shardmill than this "
                "process. Install the same build of shardmill[flows] on both, and restart them."
            )
        with redirect_progress(self._send_progress if self.progress_topic else None):
            return self.function(*self.arguments)

    def _send_progress(self, value: Any) -> None:
        assert self.progress_topic
        get_worker().log_event(self.progress_topic, (self.key, value))


@dataclass(frozen=True)
class _Submission[Item]:
    item: Item = field(repr=False)
    future: _Future
    resubmit_count: int


class _FuturePool[Item]:
    """A `TaskPool` of Dask futures. Progress values arrive as events on a topic of its own."""

    def __init__(
        self,
        cluster: DaskCluster,
        client: Client,
        function: Callable[..., Any],
        shared: tuple[Any, ...],
        on_progress: ProgressCallback[Item] | None,
    ) -> None:
        self._cluster = cluster
        self._client = client
        self._function = function
        self._shared = shared
        self._on_progress = on_progress
        self._submissions: dict[str, _Submission[Item]] = {}
        self._task_finished = threading.Event()
        self._thread_count = 0
        self._thread_count_time = -math.inf
        self._progress_topic = f"shardmill-{uuid.uuid4().hex}" if on_progress else None
        self._progress_events: deque[tuple[float, tuple[str, Any]]] = deque()
        self._subscribe_to_progress()

    @property
    def pending_count(self) -> int:
        return len(self._submissions)

    def get_capacity(self) -> int:
        self._poll_workers()
        return _TASKS_PER_THREAD * self._thread_count

    def submit(self, item: Item, resubmit_count: int = 0) -> None:
        key = f"{self._function.__name__}-{uuid.uuid4().hex}"
        arguments = (item, *self._shared)
        task = _Task(key, self._function, arguments, self._progress_topic, self._cluster.source_digest)
        future = self._client.submit(task, key=key)
        self._submissions[key] = _Submission(item, future, resubmit_count)
        future.add_done_callback(lambda _: self._task_finished.set())

    def collect(self) -> list[tuple[Item, Any]]:
        outcomes: list[tuple[Item, Any]] = []
        while not outcomes:
            for key in self._wait_for_finished_keys():
                submission = self._submissions.pop(key)
                try:
                    outcomes.append((submission.item, self._fetch_outcome(submission.future)))
                except CancelledError as error:
                    self._resubmit(submission, error)
        return outcomes

    def close(self) -> None:
        for submission in self._submissions.values():
            submission.future.release()
        if self._progress_topic and self._client.status == "running":
            self._client.unsubscribe_topic(self._progress_topic)

    def _poll_workers(self) -> None:
        """Refresh the thread count at intervals. That also makes a local cluster replace its dead workers."""
        if time.monotonic() - self._thread_count_time > POLL_SECONDS:
            self._thread_count = self._cluster.wait_for_workers()
            self._thread_count_time = time.monotonic()

    def _subscribe_to_progress(self) -> None:
        if self._progress_topic:
            self._client.subscribe_topic(self._progress_topic, self._progress_events.append)

    def _deliver_progress(self) -> None:
        while self._on_progress and self._progress_events:
            _, (key, value) = self._progress_events.popleft()
            if key in self._submissions:
                self._on_progress(self._submissions[key].item, value)

    def _wait_for_finished_keys(self) -> list[str]:
        while True:
            self._deliver_progress()
            keys = [key for key, submission in self._submissions.items() if submission.future.done()]
            if keys:
                return keys
            self._poll_workers()
            self._task_finished.wait(POLL_SECONDS)
            self._task_finished.clear()

    def _fetch_outcome(self, future: Future[Any]) -> Any:
        try:
            while True:
                # A result is lost with its worker. Dask then computes it again, which needs a live worker.
                with suppress(TimeoutError):
                    return future.result(timeout=1)
                if future.status == "error":  # The task itself raised `TimeoutError`.
                    return future.result()
                self._poll_workers()
        except KilledWorker as error:
            return WorkerCrash(error.allowed_failures + 1)
        finally:
            future.release()

    def _resubmit(self, submission: _Submission[Item], error: CancelledError) -> None:
        """A client reconnects by itself, but it cancels its futures and loses its subscriptions."""
        is_disconnection = getattr(error, "reason", "") == "scheduler-connection-lost"
        if not is_disconnection or submission.resubmit_count >= _MAX_RESUBMIT_COUNT:
            raise ClusterError(f"The Dask cluster cancelled a task. {error}") from None
        self._subscribe_to_progress()
        self.submit(submission.item, submission.resubmit_count + 1)
