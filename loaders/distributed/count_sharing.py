"""Divide a counting scan among the ranks that need it, through the job's store.

A rank claims a task only when it is about to run it, and then receives the others' results. So it waits only
for ranks that are scanning, and one that is alone runs every task. A job's key identifies its results, so
ranks need no other agreement, and a late rank finds them all.
"""

import logging
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import batched
from typing import Any, override

import torch.distributed as dist

from shardmill.loaders.distributed.coordinator import connect_store, has_store
from shardmill.loaders.distributed.ranks import get_environment_ranks, get_group_ranks
from shardmill.loaders.sources.count_runner import CountJob, CountRunner, ProgressLogger
from shardmill.sizes import MiB

_HEARTBEAT_SECONDS = 1.0
_STALL_TIMEOUT = 30.0
"""After this many seconds without any rank's heartbeat, the unfinished tasks are claimed again."""
_MAX_POLL_SECONDS = 0.5
_TASKS_PER_REQUEST = 64
_MAX_VALUE_BYTES = 4 * MiB
"""A TCPStore refuses a value of over 8 MiB."""
_HEADER_BYTES = 4

_log = logging.getLogger("shardmill")


class RankRunner(CountRunner):
    """Looks up the job's store at each use. Without one, it runs every task in this process."""

    def __reduce__(self) -> tuple[type[CountRunner], tuple[()]]:
        return CountRunner, ()  # A subprocess is no rank, and must not import torch.

    @override
    def get_parallelism(self) -> int:
        if not has_store():
            return 1
        return (get_group_ranks() or get_environment_ranks()).world_size

    @override
    def run_job(self, job: CountJob) -> Generator[tuple[int, bytes]]:
        job = replace(job, description=f"{job.description}, which dataset.prepare() does once for all jobs")
        remaining_indices = set(range(len(job.tasks)))
        if job.tasks and self.get_parallelism() > 1:
            try:
                for index, result in _SharedJob(job, connect_store()).iter_results():
                    remaining_indices.remove(index)
                    yield index, result
            except RuntimeError as error:  # The rank that hosts the store may have exited.
                _log.info("This rank continues the scan alone: %s", error)
        # A task that failed on another rank runs here too, so that each rank raises its error.
        indices = sorted(remaining_indices)
        for offset, result in super().run_job(replace(job, tasks=[job.tasks[index] for index in indices])):
            yield indices[offset], result


class _SharedJob:
    """One rank's part in a job. A failed task's result is empty."""

    def __init__(self, job: CountJob, store: Any) -> None:
        self._job = job
        self._store: Any = dist.PrefixStore(f"shardmill/counts/{job.key}", store)  # type: ignore[attr-defined]
        self._round = 0
        self._progress = ProgressLogger(job)
        self._reports_progress = False
        """Only the rank that runs the first task does."""

    def iter_results(self) -> Iterator[tuple[int, bytes]]:
        """Run tasks until all are claimed, and then yield the index and result of each that succeeds."""
        self._run_unclaimed_tasks()
        for indices in batched(range(len(self._job.tasks)), _TASKS_PER_REQUEST, strict=False):
            keys = list(map(_get_result_key, indices))
            self._wait_for_keys(keys)
            for index, first_value in zip(indices, self._store.multi_get(keys), strict=True):
                result = self._read_result(index, bytes(first_value))
                if result:
                    yield index, result

    def _run_unclaimed_tasks(self) -> None:
        with self._send_heartbeats():
            for index in iter(self._claim_task, None):
                self._reports_progress |= index == 0 and not self._round
                result = b""
                try:
                    result = self._job.tasks[index](self._job.scanner)
                finally:
                    self._write_result(index, result)
                self._store.add("completed", 1)
                self._report_progress()

    def _claim_task(self) -> int | None:
        """Return a task that no rank has claimed in this round, and that has no result."""
        while True:
            index: int = self._store.add(f"claims/{self._round}", 1) - 1
            if index >= len(self._job.tasks):
                return None
            if not self._round or not self._store.check([_get_result_key(index)]):
                return index

    def _wait_for_keys(self, keys: list[str]) -> None:
        last_heartbeat, deadline, poll_seconds = None, 0.0, 0.005
        while not self._store.check(keys):
            heartbeat = self._store.add("heartbeats", 0)
            if heartbeat != last_heartbeat:
                last_heartbeat, deadline = heartbeat, time.monotonic() + _STALL_TIMEOUT
            elif time.monotonic() > deadline:
                self._round += 1
                self._run_unclaimed_tasks()
                last_heartbeat = None
            self._report_progress()
            time.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _MAX_POLL_SECONDS)

    @contextmanager
    def _send_heartbeats(self) -> Iterator[None]:
        stopped = threading.Event()

        def send_until_stopped() -> None:
            with suppress(RuntimeError):  # The scanning thread's next request fails too.
                while not stopped.wait(_HEARTBEAT_SECONDS):
                    self._store.add("heartbeats", 1)

        thread = threading.Thread(target=send_until_stopped, name="shardmill-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()

    def _report_progress(self) -> None:
        if self._reports_progress:
            self._progress.report_completed(min(self._store.add("completed", 0), len(self._job.tasks)))

    def _write_result(self, index: int, result: bytes) -> None:
        """The first value starts with the number of further ones, and is written last."""
        key = _get_result_key(index)
        offsets = range(_MAX_VALUE_BYTES, len(result), _MAX_VALUE_BYTES)
        for value_index, offset in enumerate(offsets):
            self._store.set(f"{key}/{value_index}", result[offset : offset + _MAX_VALUE_BYTES])
        self._store.set(key, len(offsets).to_bytes(_HEADER_BYTES) + result[:_MAX_VALUE_BYTES])

    def _read_result(self, index: int, first_value: bytes) -> bytes:
        key, value_count = _get_result_key(index), int.from_bytes(first_value[:_HEADER_BYTES])
        values = [self._store.get(f"{key}/{value_index}") for value_index in range(value_count)]
        return b"".join([first_value[_HEADER_BYTES:], *values])


def _get_result_key(task_index: int) -> str:
    return f"results/{task_index}"
