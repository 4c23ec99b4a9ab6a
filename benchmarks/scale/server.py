"""Serve a directory over HTTP on loopback, and count the requests and bytes of all of a job's processes."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.file_server import FileServer


class CountingServer(FileServer):
    """Counts the requests for the files below `root`."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._lock = threading.Lock()
        self._counts = Counter(requests=0, chunk_requests=0, bytes=0, chunk_bytes=0)

    def get_counts(self) -> dict[str, int]:
        """Return the number of requests and the bytes of their responses, in total and for chunks."""
        with self._lock:
            return dict(self._counts)

    def prepare_response(self, path: Path, nbytes: int) -> None:
        with self._lock:
            self._counts.update(requests=1, bytes=nbytes)
            if path.parent.name in ("chunks", "outlines"):
                self._counts.update(chunk_requests=1, chunk_bytes=nbytes)


@contextmanager
def serve_directory(root: Path) -> Iterator[CountingServer]:
    """Yield a running server."""
    with CountingServer(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
