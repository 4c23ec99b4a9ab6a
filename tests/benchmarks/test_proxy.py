import http.client
import http.server
import os
import sys
import threading
import time
from contextlib import closing

import pytest

from benchmarks.proxy import run_delay_proxy

BODY = os.urandom(3_000_000)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(BODY)))
        self.end_headers()
        self.wfile.write(BODY)


@pytest.mark.skipif(sys.platform != "linux", reason="the proxy splices")
def test_every_request_on_a_connection_is_delayed_limited_and_answered_completely():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        with (
            run_delay_proxy(server.server_port, 0.2, 20e6) as endpoint,
            closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as client,
        ):
            for _ in range(3):
                start = time.monotonic()
                client.request("GET", "/")
                assert client.getresponse().read() == BODY
                assert time.monotonic() - start >= 0.2 + 0.9 * len(BODY) / 20e6
        server.shutdown()
