"""Emulators of Azure, GCS and the Hugging Face Hub on loopback, with dummy keys."""

import base64
import gzip
import hashlib
import json
import re
import shutil
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx
import pytest

from tests.support.servers import find_free_port, run_server, run_web_server, wait_until

_AZURE_KEY = base64.b64encode(b"dummy").decode()
_HUB_ROUTE = re.compile(
    r"(?:/api)?/datasets/org/name(?:/(?P<action>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)
_GCS_PROGRAM = """
import sys, threading
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").start()
threading.Event().wait()
"""


def is_listening(url):
    try:
        return bool(httpx.get(url, trust_env=False))
    except httpx.TransportError:
        return False


@contextmanager
def run_azurite(directory):
    """Yield the storage options of an Azurite server with a container named `bucket`."""
    program = shutil.which("azurite-blob")
    if program is None:
        pytest.skip("azurite-blob is not on the PATH")
    from azure.storage.blob import BlobServiceClient

    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}/account"
    flags = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [
        "env",
        f"AZURITE_ACCOUNTS=account:{_AZURE_KEY}",
        program,
        "--blobHost=127.0.0.1",
        f"--blobPort={port}",
    ]
    with run_server([*command, *flags], cwd=directory):
        wait_until(lambda: is_listening(endpoint), "Azurite")
        connection_string = f"AccountName=account;AccountKey={_AZURE_KEY};BlobEndpoint={endpoint};"
        with BlobServiceClient.from_connection_string(connection_string) as client:
            client.create_container("bucket")
        yield {"connection_string": connection_string}


@contextmanager
def run_gcs_emulator(directory):
    """Yield the options of an emulator that has a bucket named `bucket`, and ignores preconditions."""
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}"
    with run_server([sys.executable, "-c", _GCS_PROGRAM, str(port)], cwd=directory):
        wait_until(lambda: is_listening(endpoint), "the GCS emulator")
        yield {"endpoint_url": endpoint, "token": "anon", "project": "test"}


@contextmanager
def run_precondition_proxy(options):
    """Yield the options of a proxy that implements `ifGenerationMatch=0` as GCS documents it."""
    lock = threading.Lock()
    client = httpx.Client(base_url=options["endpoint_url"], trust_env=False)

    def build_response(request):
        with lock:
            if parse_qs(urlsplit(request.path).query).get("ifGenerationMatch") == ["0"]:
                name = json.loads(re.search(rb"\{.*\}", request.body)[0])["name"]
                if client.get(f"/storage/v1/b/bucket/o/{quote(name, safe='')}").is_success:
                    return 412, {}, b'{"error": {"code": 412, "message": "Precondition Failed"}}'
            headers = {
                name: value for name, value in request.headers.items() if name in ("Content-Type", "Range")
            }
            response = client.request(request.command, request.path, content=request.body, headers=headers)
        return (
            response.status_code,
            {"Content-Type": response.headers.get("Content-Type", "")},
            response.content,
        )

    with client, run_web_server(build_response) as server:
        yield options | {"endpoint_url": server.url}


@contextmanager
def run_transcoding_proxy(options):
    """Yield the options of a proxy that serves objects as if they had `Content-Encoding: gzip`."""

    def build_response(request):
        accepts_gzip = "gzip" in request.headers.get("Accept-Encoding", "")
        headers = {"Range": request.headers["Range"]} if accepts_gzip and "Range" in request.headers else {}
        response = client.get(request.path, headers=headers)
        if "alt=media" not in request.path:
            return response.status_code, {}, response.content
        if accepts_gzip:
            return response.status_code, {"Content-Encoding": "gzip"}, response.content
        return 200, {}, gzip.decompress(response.content)

    with (
        httpx.Client(base_url=options["endpoint_url"], trust_env=False) as client,
        run_web_server(build_response) as server,
    ):
        yield options | {"endpoint_url": server.url}


def list_hub_entries(files, prefix, is_recursive):
    """Return the Hub's tree entries for the paths in `files` that start with `prefix`."""
    entries = {}
    for path, data in files.items():
        if path.startswith(prefix):
            name, slash, _ = path.removeprefix(prefix).partition("/")
            if slash and not is_recursive:
                entries[prefix + name] = {"type": "directory", "oid": "0", "size": 0}
            else:
                entries[path] = {"type": "file", "oid": hashlib.sha1(data).hexdigest(), "size": len(data)}
    return [{"path": path, **entry} for path, entry in entries.items()]


def find_hub_entries(files, requested_paths):
    """Return the tree entry of each requested path that exists."""
    entries = []
    for path in requested_paths:
        parent_prefix = path[: path.rfind("/") + 1]
        entries += [entry for entry in list_hub_entries(files, parent_prefix, False) if entry["path"] == path]
    return entries


@contextmanager
def run_hub_server(directory):
    """Serve the private repository `datasets/org/name`. Each subdirectory of `directory` is a branch."""
    files_by_commit = {}

    def resolve_commit(revision):
        """Snapshot a branch, and return its commit hash. Return None for an unknown revision."""
        branch = directory / quote(revision, safe="")
        if not branch.is_dir():
            return revision if revision in files_by_commit else None
        paths = sorted(filter(Path.is_file, branch.rglob("*")))
        files = {str(path.relative_to(branch)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        files_by_commit[commit] = files
        return commit

    def build_response(request):
        route = _HUB_ROUTE.fullmatch(urlsplit(request.path).path)
        if request.headers.get("Authorization") != "Bearer hf_dummy":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not route:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = resolve_commit(unquote(route["revision"] or "main"))
        if not commit:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = files_by_commit[commit]
        path = unquote(route["path"] or "")
        if route["action"] == "resolve" and path in files:
            start, *last = map(int, re.findall(r"\d+", request.headers.get("Range", "0")))
            stop = last[0] + 1 if last else None
            return 206, {}, files[path][start:stop]
        if route["action"] in (None, "revision"):
            return 200, {}, json.dumps({"id": "org/name", "sha": commit}).encode()
        if route["action"] == "paths-info":
            requested_paths = parse_qs(request.body.decode())["paths"]
            return 200, {}, json.dumps(find_hub_entries(files, requested_paths)).encode()
        entries = list_hub_entries(files, f"{path}/".lstrip("/"), "recursive=true" in request.path.lower())
        if entries:
            return 200, {}, json.dumps(entries).encode()
        return 404, {"X-Error-Code": "EntryNotFound"}, b""

    with run_web_server(build_response) as server:
        server.options = {"endpoint": server.url, "token": "hf_dummy"}
        yield server
