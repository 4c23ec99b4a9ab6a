"""A loopback proxy in front of the test's S3 server, which records requests and injects faults."""

import http.client
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.servers import serve_in_thread

S3_CODES = {
    301: "PermanentRedirect",
    307: "TemporaryRedirect",
    400: "InvalidRequest",
    403: "AccessDenied",
    404: "NoSuchKey",
    405: "MethodNotAllowed",
    408: "RequestTimeout",
    409: "OperationAborted",
    412: "PreconditionFailed",
    416: "InvalidRange",
    429: "TooManyRequests",
    500: "InternalError",
    501: "NotImplemented",
    502: "BadGateway",
    503: "SlowDown",
    504: "GatewayTimeout",
}


class _Handler(BaseHTTPRequestHandler):
    def forward_request(self):
        proxy = self.server
        proxy.requests.append((self.command, self.path))
        fault = proxy.select_fault(self.command, self.path)
        if self.headers["Expect"]:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "hang":
            time.sleep(2)
        if fault in ("drop", "hang"):
            return
        if isinstance(fault, int):
            fault = (fault, S3_CODES[fault])
        if isinstance(fault, tuple):
            self.write_error(*fault)
            return
        with closing(http.client.HTTPConnection(proxy.target)) as upstream:
            upstream.request(self.command, self.path, request_body, dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
        proxy.bytes_sent += len(body)
        if fault == "cut":
            body = body[: len(body) // 2]
        if fault != "lost":
            self.write_response(response.status, response.getheaders(), body)

    def write_error(self, status, code_or_body):
        is_xml = code_or_body.startswith("<")
        body = (code_or_body if is_xml else f"<Error><Code>{code_or_body}</Code></Error>").encode()
        self.write_response(status, [("Content-Length", len(body))], b"" if self.command == "HEAD" else body)

    def write_response(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *arguments):
        pass


class FaultProxy(ThreadingHTTPServer):
    """The proxy.

    Attributes:
        select_fault: A function of the method and the path. It returns None; a status; a status with an S3
            error code or an XML body; "hang" or "drop", for a request that never reaches the server; or
            "lost" or "cut", for a response that is discarded or truncated.
        requests: The method and path of each request.
        bytes_sent: The total size of the server's response bodies.
        options: Storage options that direct a client to the proxy.
    """

    request_queue_size = 256

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = endpoint.removeprefix("http://")
        self.select_fault = lambda method, path: None
        self.requests = []
        self.bytes_sent = 0
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}


@contextmanager
def run_fault_proxy(endpoint):
    """Run a `FaultProxy` for the S3 server at `endpoint`."""
    with serve_in_thread(FaultProxy(endpoint)) as proxy:
        yield proxy
