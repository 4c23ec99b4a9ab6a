"""Serve a directory's files as read-only S3 objects on loopback, with a delay before each response.

It uses `sendfile` from several processes, so that it takes little of the cores that it shares with the
loader.
"""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.file_server import FileServer

_PROCESS_COUNT = 6
_OBJECT_HEADERS = {"ETag": '"0"', "Last-Modified": "Thu, 01 Jan 1970 00:00:00 GMT"}


class _DelayingServer(FileServer):
    def __init__(self, root: Path, delay: float) -> None:
        super().__init__(root, _OBJECT_HEADERS)
        self._delay = delay

    def prepare_response(self, path: Path, nbytes: int) -> None:
        time.sleep(self._delay)


@contextmanager
def serve_directory(root: Path, delay: float) -> Iterator[str]:
    """Yield the endpoint. Each subdirectory of `root` is a bucket."""
    with _DelayingServer(root, delay) as server:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=server.serve_forever, daemon=True) for _ in range(_PROCESS_COUNT)]
        for process in processes:
            process.start()
        try:
            yield server.url
        finally:
            for process in processes:
                process.kill()
