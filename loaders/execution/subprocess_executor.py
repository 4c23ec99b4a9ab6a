"""Run a pass in a reader process and its decoding processes, which share no GIL with the training loop."""

import atexit
import os
import signal
import socket
import threading
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import cache

from shardmill.errors import ShardmillError
from shardmill.loaders.collate.builder import BatchBuilder, BuiltSteps
from shardmill.loaders.decode.audio import DecodeAudio
from shardmill.loaders.decode.image import DecodeImage
from shardmill.loaders.decode.video import DecodeVideo
from shardmill.loaders.execution import decoder_process, reader_process
from shardmill.loaders.execution.channel import Channel
from shardmill.loaders.execution.pass_plan import PassPlan, open_context
from shardmill.loaders.scan.dataset_scan import DatasetScan
from shardmill.loaders.sources.counters import Counters
from shardmill.processes.fork_server import ForkServer, Worker
from shardmill.storage.cache import list_read_versions
from shardmill.storage.urls import get_protocol

_MAX_DECODERS = 48
"""One reader process cannot supply more."""
_DECODER_MODULES: dict[type, list[str]] = {
    DecodeAudio: ["shardmill.media.audio"],
    DecodeImage: ["shardmill.loaders.decode.jpeg", "shardmill.loaders.decode.resample"],
    DecodeVideo: ["shardmill.media.video", "shardmill.loaders.decode.resample"],
}

_server_lock = threading.Lock()


class SubprocessError(ShardmillError):
    """One of the loader's processes has died."""


@cache
def _get_fork_server(pid: int) -> ForkServer:
    # pyarrow would import pandas, which the loader does not need and which doubles the start-up time.
    server = ForkServer([reader_process.__name__], hidden_modules=["pandas"])
    atexit.register(_close_fork_server, server, pid)
    return server


def _close_fork_server(server: ForkServer, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the exit handlers.
        server.close()


def preload_modules(scans: Sequence[DatasetScan], builder: BatchBuilder) -> None:
    """Have the fork server import what a pass needs, once for all its processes, without waiting for it.

    Args:
        scans: This job's datasets, in the order of the mixture.
        builder: Determines the columns and decoders of the pass.
    """
    modules = {"s3fs" for scan in scans if get_protocol(scan.source.url) == "s3"}
    for decoder in builder.decoders.file_decoders.values():
        modules.update(_DECODER_MODULES.get(type(decoder), ()))
    with _server_lock:
        _get_fork_server(os.getpid()).preload(sorted(modules))


class SubprocessExecutor:
    """The processes last for one pass, and exit as soon as their connection to this process closes.

    Args:
        plan: The pass to read.
        counters: Receives the statistics of the pass.
    """

    def __init__(self, plan: PassPlan, counters: Counters) -> None:
        self._plan, self._counters = plan, counters
        self._reader: Worker | None = None

    def iter_steps(self) -> Generator[BuiltSteps]:
        """Yield the built steps in order. Closing the generator ends the processes.

        Raises:
            SubprocessError: If one of the processes dies.
        """
        preload_modules(self._plan.epoch.scans, self._plan.builder)
        # The reader's cache lease ends with the pass. Opening one here marks the versions as in use for as
        # long as the datasets exist, which protects their entries between passes.
        with open_context(self._plan.epoch.scans, core_count=1):
            yield from self._run_processes()

    def cancel(self) -> None:
        """Shut down the connection to the reader, so that a blocked `iter_steps` raises."""
        if self._reader:
            with suppress(OSError):  # It is closed already.
                self._reader.connection.shutdown(socket.SHUT_RDWR)

    def _run_processes(self) -> Generator[BuiltSteps]:
        plan = self._plan
        decoder_count = min(plan.core_count, _MAX_DECODERS) if plan.builder.decodes_files else 0
        with _server_lock:
            server = _get_fork_server(os.getpid())
            reader = self._reader = server.fork(reader_process.__name__)
            decoders = [server.fork(decoder_process.__name__) for _ in range(decoder_count)]
        try:
            yield from self._receive_steps(reader, decoders)
        except reader_process.DecoderExitError as error:
            activity = f'that was decoding "{error.column_name}"'
            raise _create_exit_error(activity, decoders[error.decoder_index].join()) from None
        finally:
            for worker in (reader, *decoders):
                worker.join()

    def _receive_steps(self, reader: Worker, decoders: list[Worker]) -> Generator[BuiltSteps]:
        channel = Channel(reader.connection)
        try:
            reader.start(len(decoders), dict(os.environ), list_read_versions())
            for decoder in decoders:
                decoder.start()
            socket.send_fds(reader.connection, [b"\0"], [decoder.connection.fileno() for decoder in decoders])
            for decoder in decoders:  # They now exit with the reader.
                decoder.connection.close()
            channel.send(self._plan)
            while True:
                content, counts = channel.receive()
                self._counters.add_counts(counts)
                if not isinstance(content, BuiltSteps):
                    break
                # Steps that were sent before the reader died are still valid.
                with suppress(ConnectionError):
                    channel.send(None)
                yield content
        except ConnectionError:
            raise _create_exit_error("that reads blocks", reader.join()) from None
        if content is not None:
            raise content


def _create_exit_error(activity: str, exit_code: int | None) -> SubprocessError:
    if exit_code is None:
        cause = "ended together with its fork server"
    elif exit_code == -signal.SIGKILL:
        cause = "was killed by SIGKILL, which the kernel sends when memory runs out: lower shuffle_buffer"
    elif exit_code < 0:
        cause = f"was killed by {signal.Signals(-exit_code).name}"
    else:
        cause = f"exited with code {exit_code}"
    return SubprocessError(
        f"The loader's process {activity} {cause}. state_dict() records the last batch that was yielded."
    )
