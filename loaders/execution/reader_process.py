"""The subprocess that holds a rank's shuffle buffer and cache lease, and builds its batches."""

import os
import pickle
import queue
import socket
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from shardmill.loaders.collate.builder import BuiltSteps
from shardmill.loaders.decode.tasks import DecodePool, DecodeTask
from shardmill.loaders.execution.channel import Channel, serialize_message
from shardmill.loaders.execution.executor import run_jobs
from shardmill.loaders.execution.pass_plan import PassPlan, open_context
from shardmill.loaders.execution.pipeline import BatchPipeline
from shardmill.loaders.execution.ring import ByteArray
from shardmill.loaders.sources.counters import Counters
from shardmill.storage.cache import inherit_read_versions

_MESSAGES_IN_FLIGHT = 2


class DecoderExitError(Exception):
    """A decoding process has exited. The training process reports its exit code.

    Args:
        decoder_index: The process's index among the decoding processes.
        column_name: The column that it was decoding.
    """

    def __init__(self, decoder_index: int, column_name: str) -> None:
        super().__init__(decoder_index, column_name)
        self.decoder_index, self.column_name = decoder_index, column_name


class ReaderMessage(NamedTuple):
    """What the reader process sends: built steps, an error, or the end of the pass."""

    content: BuiltSteps | BaseException | None
    """None ends the pass."""
    counts: Counter[str]
    """The increments of the counters since the previous message."""


class _DecoderProcesses:
    """Sends each task to whichever decoding process is idle."""

    def __init__(self, connections: list[socket.socket]) -> None:
        self._idle: queue.SimpleQueue[tuple[int, Channel]] = queue.SimpleQueue()
        for index, connection in enumerate(connections):
            self._idle.put((index, Channel(connection)))

    def run_task(self, task: DecodeTask) -> list[Any]:
        index, channel = self._idle.get()
        try:
            channel.send(task)
            results: list[Any] | Exception = channel.receive()
        except ConnectionError:
            raise DecoderExitError(index, task.column_name) from None
        finally:
            self._idle.put((index, channel))
        if isinstance(results, Exception):
            raise results
        return results


def run_worker(
    connection: socket.socket,
    decoder_count: int,
    environment: dict[str, str],
    read_versions: set[tuple[str, str]],
) -> None:
    """Receive the decoders' connections and a `PassPlan`, and send a `ReaderMessage` for each job.

    Args:
        connection: Its peer is the training process.
        decoder_count: The number of decoding processes.
        environment: The training process's variables, which replace this one's.
        read_versions: The training process's result of `list_read_versions`.
    """
    # The fork server may have started before credentials were set.
    os.environ.clear()
    os.environ.update(environment)
    inherit_read_versions(read_versions)
    _, descriptors, *_ = socket.recv_fds(connection, 1, decoder_count)
    channel, counters = Channel(connection), Counters()
    outcome: BaseException | None = None
    try:
        _send_steps(channel, [socket.socket(fileno=descriptor) for descriptor in descriptors], counters)
    except Exception as error:
        outcome = _make_picklable(error)
    channel.send(ReaderMessage(outcome, counters.take_counts()))
    while True:  # Exiting with unread acknowledgements would reset the connection before the last read.
        channel.receive()


def _send_steps(channel: Channel, decoder_connections: list[socket.socket], counters: Counters) -> None:
    plan: PassPlan = channel.receive()
    decode_pool = DecodePool(allocate=channel.ring.allocate)
    if decoder_connections:
        # Twice the threads, so that a process gets its next task while its results are being copied.
        threads = ThreadPoolExecutor(2 * len(decoder_connections))
        run_task = _DecoderProcesses(decoder_connections).run_task
        decode_pool = DecodePool(len(decoder_connections), threads.map, run_task, channel.ring.allocate)

    def build_message(job: Callable[[], BuiltSteps]) -> tuple[bytes, list[ByteArray]]:
        return serialize_message(ReaderMessage(job(), counters.take_counts()), channel.ring)

    with open_context(plan.epoch.scans, plan.core_count, counters) as context:
        pipeline = BatchPipeline(plan, context, decode_pool, allow_views=False)
        jobs = (partial(build_message, job) for job in pipeline.iter_build_jobs())
        for sent_count, message in enumerate(run_jobs(jobs, plan, context, shares_gil=False), 1):
            channel.send_serialized(*message)
            if sent_count >= _MESSAGES_IN_FLIGHT:
                channel.receive()


def _make_picklable(error: Exception) -> Exception:
    description = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"The loader's reader process failed:\n{description}")
    copy.add_note(f"In the loader's reader process:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return copy
