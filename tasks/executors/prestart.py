"""The fork server for ingestion's local workers, which a command may start before its own imports."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shardmill.processes.fork_server import ForkServer

_prestarted_servers: list[ForkServer] = []


def acquire_fork_server() -> ForkServer:
    """Return the prestarted server, or a new one. The caller closes it."""
    if _prestarted_servers:
        return _prestarted_servers.pop()
    return ForkServer(preload=["shardmill.tasks.conversion.jobs"])


@contextmanager
def prestart_fork_server() -> Iterator[None]:
    """Start a server for the next `acquire_fork_server`, so that its imports overlap the caller's."""
    with closing(acquire_fork_server()) as server:
        _prestarted_servers.append(server)
        try:
            yield
        finally:
            _prestarted_servers.clear()
