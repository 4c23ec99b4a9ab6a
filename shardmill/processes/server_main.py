"""The fork server's program. Its arguments are the modules to hide.

Each request lists modules to import. A request for a worker also carries two sockets: the worker's connection
to the client, and one on which the server reports the worker's exit code.
"""

import gc
import json
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import numpy as np

from shardmill.processes.fork_server import REQUEST_BYTES
from shardmill.processes.hidden_modules import hide_modules
from shardmill.processes.messages import receive_message

_exit_sockets: dict[int, socket.socket] = {}
"""By process id, for each running worker."""


def main() -> None:
    """Serve requests from standard input until the client closes it."""
    signal.signal(signal.SIGCHLD, _report_exit_codes)
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, REQUEST_BYTES, 2)
        if not request:
            os._exit(0)
        modules = [import_module(name) for name in json.loads(request)]
        gc.freeze()  # Otherwise each full collection would traverse every imported object.
        if descriptors:
            _fork_worker(modules[0].run_worker, requests, *descriptors)


def _fork_worker(
    run_worker: Callable[..., None], requests: socket.socket, descriptor: int, exit_descriptor: int
) -> None:
    exit_socket = socket.socket(fileno=exit_descriptor)
    with socket.socket(fileno=descriptor) as connection:
        # The only other thread is that of Arrow's allocator, which has fork handlers.
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if not pid:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited_socket in (requests, exit_socket, *_exit_sockets.values()):
                inherited_socket.close()
            _run_until_closed(run_worker, connection)
    _exit_sockets[pid] = exit_socket
    _report_exit_codes()  # The worker may have exited before it was registered.


def _report_exit_codes(*_: object) -> None:
    for pid in list(_exit_sockets):
        with suppress(OSError):  # A nested call has reaped the worker, or the client has stopped listening.
            exited_pid, status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                with _exit_sockets.pop(pid) as exit_socket:
                    exit_socket.sendall(b"%d" % os.waitstatus_to_exitcode(status))


def _run_until_closed(run_worker: Callable[..., None], connection: socket.socket) -> NoReturn:
    exit_code = 0
    try:
        np.random.seed()
        # A transform's own processes must not hold the connection open.
        connection.set_inheritable(False)
        os.register_at_fork(after_in_child=connection.close)
        arguments, scratch_directory = pickle.loads(receive_message(connection))
        threading.Thread(target=_exit_when_closed, args=[connection, scratch_directory], daemon=True).start()
        run_worker(connection, *arguments)
    except ConnectionError, EOFError:
        pass
    except Exception:
        traceback.print_exc()
        exit_code = 1
    finally:
        os._exit(exit_code)  # A task may still be running, and nothing waits for its result.


def _exit_when_closed(connection: socket.socket, scratch_directory: str | None) -> None:
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    if scratch_directory:
        shutil.rmtree(scratch_directory, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    with hide_modules(sys.argv[1:]):
        main()
