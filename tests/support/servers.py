"""Real servers on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

S3_KEYS = {
    "AWS_ACCESS_KEY_ID": "shardmill",
    "AWS_SECRET_ACCESS_KEY": "shardmill-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
}
MINIO_SETTINGS = {
    "MINIO_BROWSER": "off",
    "MINIO_ROOT_PASSWORD": S3_KEYS["AWS_SECRET_ACCESS_KEY"],
    "MINIO_ROOT_USER": S3_KEYS["AWS_ACCESS_KEY_ID"],
    "MINIO_UPDATE": "off",
}


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, description, timeout=240):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.05)
    return result


def is_responding(url):
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except urllib.error.HTTPError as error:
        error.close()
    except OSError:
        pass
    return False


@contextmanager
def run_server(command, ready_url=None, **options):
    """Run a server until the block ends."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **options}
    with subprocess.Popen(command, **options) as process:
        try:
            if ready_url:
                wait_until(lambda: process.poll() is not None or is_responding(ready_url), ready_url)
                assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield process
        finally:
            process.terminate()
            try:
                process.wait(15)
            except subprocess.TimeoutExpired:
                process.kill()


@contextmanager
def run_s3_server(directory):
    """Run MinIO if it is on the PATH, or else moto, and yield the endpoint."""
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    if shutil.which("minio"):
        command = ["minio", "server", str(directory), "--address", f"127.0.0.1:{port}"]
        ready_url = f"{endpoint}/minio/health/cluster"
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        ready_url = endpoint
    with run_server(command, ready_url, env=os.environ | MINIO_SETTINGS):
        yield endpoint


@contextmanager
def run_web_server(build_response):
    """Run a server that records `.requests`. `build_response(handler)` returns (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests.append(self)
            status, headers, body = build_response(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_DELETE = do_HEAD = do_POST = handle_request

        def log_message(self, *message):
            pass

    with serve_in_thread(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


@contextmanager
def serve_in_thread(server):
    """Run a `socketserver` server until the block ends, and then close it."""
    with server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
