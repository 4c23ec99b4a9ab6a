"""The read-only HTTP server on loopback that the scale and GPU benchmarks extend."""

from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class FileServer(ThreadingHTTPServer):
    """Serves the files below `root` with `sendfile`, and adds `file_headers` to each file's response."""

    request_queue_size = 1024

    def __init__(self, root: Path, file_headers: dict[str, str] | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root.resolve()
        self.file_headers = file_headers or {}
        self.url = f"http://127.0.0.1:{self.server_port}"

    def prepare_response(self, path: Path, nbytes: int) -> None:
        """Run before each response, whose body has `nbytes`. By default, do nothing."""

    def handle_error(self, request: object, client_address: object) -> None:
        """A loader that stops resets its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FileServer

    def do_GET(self) -> None:
        path = (self.server.root / self.path.partition("?")[0].lstrip("/")).resolve()
        if not (path.is_relative_to(self.server.root) and path.is_file()):
            self.server.prepare_response(path, 0)
            self._send_headers(HTTPStatus.NOT_FOUND, {"Content-Length": 0})
            return
        size = path.stat().st_size
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        start, stop = int(first), min(size, int(last or size) + 1)
        body_nbytes = stop - start if self.command == "GET" else 0
        self.server.prepare_response(path, body_nbytes)
        headers: dict[str, object] = {"Content-Length": stop - start, "Accept-Ranges": "bytes"}
        headers |= self.server.file_headers
        if "Range" in self.headers:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._send_headers(HTTPStatus.PARTIAL_CONTENT if "Range" in self.headers else HTTPStatus.OK, headers)
        if body_nbytes:
            with path.open("rb") as file:
                self.connection.sendfile(file, start, body_nbytes)

    do_HEAD = do_GET

    def _send_headers(self, status: HTTPStatus, headers: dict[str, object]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
