"""The client of a fork server: a fresh interpreter from which workers fork, so that they share its imports.

The server runs `server_main.py`. It never imports the user's main script, and never initialises CUDA. Each
worker has a socket to the client, and exits when that closes.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardmill.processes.messages import send_message
from shardmill.sizes import MiB

REQUEST_BYTES = 512
_EXIT_TIMEOUT = 5

_client_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_client_sockets() -> None:
    """Keep a fork of the client, such as a `DataLoader` worker, from holding the workers' sockets open."""
    for client_socket in list(_client_sockets):
        client_socket.close()


os.register_at_fork(after_in_child=_close_client_sockets)


def _create_socket_pair() -> tuple[socket.socket, socket.socket]:
    client_socket, peer_socket = socket.socketpair()
    client_socket.settimeout(None)  # Overrides `socket.setdefaulttimeout`.
    peer_socket.settimeout(None)
    _client_sockets.add(client_socket)
    return client_socket, peer_socket


def _is_closed(connection: socket.socket) -> bool:
    """Return whether the peer has closed `connection`. The peer must never write to it."""
    with suppress(BlockingIOError):
        with suppress(ConnectionError):
            connection.recv(1, socket.MSG_DONTWAIT)
        return True
    return False


class Worker:
    """The client's handle on one forked process.

    Args:
        connection: A socket to the worker, also available as an attribute. Closing it ends the worker.
        exit_socket: The socket on which the fork server reports the worker's exit code.
    """

    def __init__(self, connection: socket.socket, exit_socket: socket.socket) -> None:
        self.connection = connection
        self._exit_socket = exit_socket

    def start(self, *arguments: Any, scratch_directory: str | None = None) -> None:
        """Call the module's `run_worker(connection, *arguments)`.

        Args:
            *arguments: Picklable values.
            scratch_directory: A directory that the worker removes if the client closes the connection first.
        """
        payload = pickle.dumps((arguments, scratch_directory))
        with suppress(ConnectionError):  # The worker has died, which the next read shows.
            send_message(self.connection, payload)

    def has_exited(self) -> bool:
        """Return whether a worker that never writes to its connection has exited."""
        return _is_closed(self.connection)

    def close(self) -> None:
        """End the worker, without waiting for it."""
        self.connection.close()
        self._exit_socket.close()

    def join(self) -> int | None:
        """End the worker and wait for it.

        Returns:
            Its exit code, which is negative for a signal, or None if the fork server did not report one.
        """
        self.connection.close()
        with self._exit_socket, suppress(OSError, ValueError):
            self._exit_socket.settimeout(_EXIT_TIMEOUT)
            return int(self._exit_socket.recv(16))
        return None


class ForkServer:
    """Starts a fork server, and restarts it if it dies.

    Args:
        preload: Modules that the server imports at once.
        hidden_modules: Modules that the server and its workers treat as not installed.
    """

    def __init__(self, preload: Sequence[str] = (), hidden_modules: Sequence[str] = ()) -> None:
        self._hidden_modules = hidden_modules
        self._processes: list[subprocess.Popen[bytes]] = []
        self._workers: list[Worker] = []
        self._requests = self._start_server()
        self.preload(preload)

    def preload(self, modules: Sequence[str]) -> None:
        """Have the server import modules for later workers, without waiting for it.

        Args:
            modules: Their import paths.
        """
        self._send_request(modules, [])

    def fork(self, module: str) -> Worker:
        """Return a new worker, which waits for `Worker.start`.

        Args:
            module: The import path of the module whose `run_worker` it then calls.
        """
        connection, worker_connection = _create_socket_pair()
        exit_socket, server_exit_socket = _create_socket_pair()
        with worker_connection, server_exit_socket:
            self._send_request([module], [worker_connection.fileno(), server_exit_socket.fileno()])
        self._workers = [worker for worker in self._workers if worker.connection.fileno() >= 0]
        self._workers.append(Worker(connection, exit_socket))
        return self._workers[-1]

    def close(self) -> None:
        """Kill the server, its workers, and every process that those have started."""
        self._requests.close()
        while self._processes:
            with self._processes.pop() as process, suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        while self._workers:
            worker = self._workers.pop()
            with suppress(OSError):
                worker.connection.settimeout(_EXIT_TIMEOUT)
                worker.connection.recv(1)
            worker.close()

    def _send_request(self, modules: Sequence[str], descriptors: list[int]) -> None:
        if _is_closed(self._requests):
            self._requests.close()
            self._requests = self._start_server()
        with suppress(ConnectionError):  # If the server has just died, the worker appears to die too.
            socket.send_fds(self._requests, [json.dumps(modules).encode().ljust(REQUEST_BYTES)], descriptors)

    def _start_server(self) -> socket.socket:
        environment = {
            "OPENBLAS_NUM_THREADS": "1",
            # Otherwise glibc unmaps each freed buffer of a few MiB, and the next one page-faults again.
            "MALLOC_MMAP_THRESHOLD_": str(32 * MiB),
            "MALLOC_TRIM_THRESHOLD_": str(256 * MiB),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        requests, server_requests = _create_socket_pair()
        with server_requests:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardmill.processes.server_main", *self._hidden_modules],
                stdin=server_requests.fileno(),
                stdout=2,  # What a transform prints must not end up in `--json` output.
                env=environment,
                start_new_session=True,  # Ctrl-C is for the client.
            )
        self._processes.append(process)
        return requests
