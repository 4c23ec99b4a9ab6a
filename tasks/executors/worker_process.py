"""A forked process that applies one function to each item that it receives, and the client's handle on it."""

import pickle
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import wait
from typing import Any, NamedTuple

lazy import cloudpickle

from shardmill.processes.fork_server import ForkServer
from shardmill.processes.messages import receive_message, send_message
from shardmill.tasks.executors.executor import redirect_progress


class EventType(Enum):
    """What a worker process reports."""

    READY = auto()
    """It has created its function, and accepts an item."""
    PROGRESS = auto()
    RESULT = auto()
    ERROR = auto()
    """The function, or its creation, raised an exception."""
    EXITED = auto()


class WorkerEvent(NamedTuple):
    """A message from a worker process.

    Attributes:
        type: What happened.
        value: The progress value, result or exception.
    """

    type: EventType
    value: Any = None


class WorkerProcess:
    """Starts a worker process, without waiting for it.

    Args:
        fork_server: The server that forks it.
        create_function: Called once in the worker. It returns the function to apply to each item.

    Attributes:
        is_ready: Whether `receive_event` has returned the `READY` event.
    """

    def __init__(self, fork_server: ForkServer, create_function: Callable[[], Callable[[Any], Any]]) -> None:
        pickled_factory = cloudpickle.dumps(create_function)
        self.is_ready = False
        self._worker = fork_server.fork(__name__)
        self._worker.start(pickled_factory)

    @property
    def connection(self) -> socket.socket:
        """The socket that becomes readable when the worker has an event."""
        return self._worker.connection

    def send_item(self, item: Any) -> None:
        """Start the function. The worker must be ready, and have no other item.

        Args:
            item: Its picklable argument.
        """
        payload = cloudpickle.dumps(item)
        with suppress(ConnectionError):  # The next event reports the exit.
            send_message(self.connection, payload)

    def has_event(self) -> bool:
        """Return whether `receive_event` would return without waiting for the worker."""
        return bool(wait([self.connection], timeout=0))

    def receive_event(self) -> WorkerEvent:
        """Wait for the worker's next event.

        Returns:
            The event, which is `EXITED` if the worker has died.
        """
        try:
            payload = receive_message(self.connection)
        except ConnectionError:
            return WorkerEvent(EventType.EXITED)
        event: WorkerEvent = pickle.loads(payload)
        self.is_ready |= event.type is EventType.READY
        return event

    def close(self) -> None:
        """Terminate the worker, even if it is running the function."""
        self._worker.close()


def run_worker(connection: socket.socket, pickled_factory: bytes) -> None:
    """Serve the `WorkerProcess` at the other end of `connection`. The fork server calls this in the worker.

    Args:
        connection: The socket to the client.
        pickled_factory: Its `create_function`.
    """

    def send_progress(value: Any) -> None:
        send_message(connection, _encode_event(EventType.PROGRESS, value))

    try:
        function = pickle.loads(pickled_factory)()
    except Exception as error:
        send_message(connection, _encode_error(error))
        return
    send_message(connection, _encode_event(EventType.READY))
    with redirect_progress(send_progress):
        while True:
            send_message(connection, _run_task(function, receive_message(connection)))


def _run_task(function: Callable[[Any], Any], pickled_item: bytearray) -> bytes:
    try:
        return _encode_event(EventType.RESULT, function(pickle.loads(pickled_item)))
    except Exception as error:
        return _encode_error(error)


def _encode_event(event_type: EventType, value: Any = None) -> bytes:
    return bytes(cloudpickle.dumps(WorkerEvent(event_type, value)))


def _encode_error(error: Exception) -> bytes:
    """An exception that cannot be pickled is sent as text, since it must not be mistaken for a crash."""
    error.add_note(f"In a worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
    try:
        payload = _encode_event(EventType.ERROR, error)
        pickle.loads(payload)
    except Exception:
        return _encode_event(EventType.ERROR, RuntimeError("".join(traceback.format_exception_only(error))))
    return payload
