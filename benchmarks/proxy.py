"""A loopback proxy that delays every request, and limits the speed of each connection, as S3 does.

It shares the cores with the tools under test, so responses pass through the kernel and never enter Python.
"""

import fcntl
import os
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

METHODS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")
PIPE_BYTES = 1 << 20
SLACK_SECONDS = 0.002
"""A connection may make up for this much lost time, since a sleep ends late."""


@contextmanager
def run_delay_proxy(port: int, delay: float, bytes_per_second: float) -> Iterator[str]:
    """Proxy the loopback server on `port`, and yield the proxy's endpoint."""

    class Connection(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                for end in (self.request, upstream):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                responses = threading.Thread(
                    target=_forward_responses, args=(upstream, self.request, bytes_per_second), daemon=True
                )
                responses.start()
                _forward_requests(self.request, upstream, delay)
                responses.join()

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = 1024

    with Server(("127.0.0.1", 0), Connection) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _forward_requests(client: socket.socket, upstream: socket.socket, delay: float) -> None:
    # A client waits for one reply before its next request, so each request starts a read.
    with suppress(OSError):
        while data := client.recv(1 << 16):
            if data.startswith(METHODS):
                time.sleep(delay)
            upstream.sendall(data)
    with suppress(OSError):
        upstream.shutdown(socket.SHUT_RDWR)


def _forward_responses(upstream: socket.socket, client: socket.socket, bytes_per_second: float) -> None:
    read_end, write_end = os.pipe()
    due_time = 0.0
    with suppress(OSError):  # Beyond the user's limit on pipe memory, the default size applies.
        fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with suppress(OSError):
        while pending_bytes := os.splice(upstream.fileno(), write_end, PIPE_BYTES):
            due_time = max(due_time, time.monotonic() - SLACK_SECONDS) + pending_bytes / bytes_per_second
            time.sleep(max(0, due_time - time.monotonic()))
            while pending_bytes:
                pending_bytes -= os.splice(read_end, client.fileno(), pending_bytes)
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(read_end)
    os.close(write_end)
