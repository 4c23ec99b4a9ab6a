"""Run the tasks of a counting scan on local processes, or on a Dask cluster. The workers import no torch."""

import pickle
import pkgutil
import socket
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from multiprocessing.connection import wait
from typing import Any, override

from shardmill.errors import ShardmillError
from shardmill.loaders.sources.count_runner import CountJob, CountRunner, ProgressLogger
from shardmill.processes.fork_server import ForkServer, Worker
from shardmill.processes.messages import receive_message, send_message

_EXECUTOR_CLASS = "shardmill.tasks.executors.auto_executor:AutoExecutor"
"""It is imported only for a scheduler, so training does not depend on ingestion's packages."""

type _IndexedTask = tuple[int, Callable[[Any], bytes]]


class ProcessRunner(CountRunner):
    """Forks workers for each job that has several tasks.

    Args:
        worker_count: The maximum number of processes.
    """

    def __init__(self, worker_count: int) -> None:
        self._worker_count = worker_count

    @override
    def get_parallelism(self) -> int:
        return self._worker_count

    @override
    def run_job(self, job: CountJob) -> Generator[tuple[int, bytes]]:
        worker_count = min(self._worker_count, len(job.tasks))
        if worker_count <= 1:
            yield from super().run_job(job)
            return
        progress, tasks = ProgressLogger(job), enumerate(job.tasks)
        serialized_scanner = pickle.dumps(job.scanner.create_worker_copy())
        running: dict[Any, tuple[Worker, int]] = {}

        def submit_task(worker: Worker) -> None:
            index, task = next(tasks, (0, None))
            if task is not None:
                running[worker.connection] = worker, index
                with _report_exit(worker):
                    send_message(worker.connection, pickle.dumps(task))

        with closing(ForkServer([__name__], hidden_modules=["pandas"])) as server:
            for worker in [server.fork(__name__) for _ in range(worker_count)]:
                worker.start(serialized_scanner)
                submit_task(worker)
            completed_count = 0
            while running:
                for connection in wait(list(running)):
                    worker, index = running.pop(connection)
                    with _report_exit(worker):
                        result = bytes(receive_message(worker.connection))
                    submit_task(worker)
                    # A task that failed runs again here, so that its error has its own type and traceback.
                    yield index, result or job.tasks[index](job.scanner)
                    completed_count += 1
                    progress.report_completed(completed_count)


class DaskRunner(CountRunner):
    """Runs tasks on the user's cluster. The caller closes it.

    Args:
        scheduler: The address of a Dask scheduler, or a `distributed.Client`, which stays open.
    """

    def __init__(self, scheduler: Any) -> None:
        self._executor = pkgutil.resolve_name(_EXECUTOR_CLASS)(scheduler=scheduler)

    def close(self) -> None:
        """Disconnect from the scheduler."""
        self._executor.close()

    @override
    def get_parallelism(self) -> int:
        return int(self._executor.get_parallelism(float("inf")))

    @override
    def run_job(self, job: CountJob) -> Generator[tuple[int, bytes]]:
        self._executor.validate_paths_visible([job.scanner.source.url])
        progress = ProgressLogger(job)
        serialized_scanner = pickle.dumps(job.scanner.create_worker_copy())
        results = self._executor.map_unordered(count_blocks, enumerate(job.tasks), serialized_scanner)
        with closing(results):
            for completed_count, ((index, _), result) in enumerate(results, 1):
                yield index, result
                progress.report_completed(completed_count)


def count_blocks(indexed_task: _IndexedTask, serialized_scanner: bytes) -> bytes:
    """Return the result of one task. A Dask worker calls this.

    Args:
        indexed_task: The task's index in its job, and the task.
        serialized_scanner: The task's pickled argument.
    """
    _, task = indexed_task
    return task(_load_scanner(serialized_scanner))


def run_worker(connection: socket.socket, serialized_scanner: bytes) -> None:
    """Serve a `ProcessRunner`. The fork server calls this in the worker.

    Args:
        connection: Receives pickled tasks. Each reply is a result, or is empty if the task failed.
        serialized_scanner: The tasks' pickled argument.
    """
    while True:
        serialized_task = receive_message(connection)
        try:
            result = pickle.loads(serialized_task)(_load_scanner(serialized_scanner))
        except Exception:
            result = b""
        send_message(connection, result)


@lru_cache(1)
def _load_scanner(serialized_scanner: bytes) -> Any:
    """A worker's tasks share a scanner, and so read the manifests once."""
    return pickle.loads(serialized_scanner)


@contextmanager
def _report_exit(worker: Worker) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        raise ShardmillError(
            f"A process of prepare() exited with code {worker.join()}. If memory ran out, lower workers=. "
            "The next call reuses the counts that were stored."
        ) from None
