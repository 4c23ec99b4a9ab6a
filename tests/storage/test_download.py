"""Downloads resume after broken connections, and detect files that change."""

import re
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from shardmill.discover.formats import detect_format
from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError, NotFoundError, StorageError
from shardmill.storage import download, retry
from shardmill.storage.backends import base
from shardmill.storage.file import File
from shardmill.storage.listing import stat_file
from shardmill.storage.urls import normalize_url
from shardmill.tasks.readers import parquet
from shardmill.tasks.readers.parquet import split_shard
from shardmill.tasks.readers.reading import compute_content_hash
from tests.support.servers import serve_in_thread
from tests.support.shards import write_jsonl, write_parquet
from tests.tasks.readers.helpers import make_shard, read_in_spans, read_shards

TABLE = pa.table({"x": np.random.default_rng(0).integers(2**62, size=40_000)})
NAMES = ["a.jsonl.zst", "a.parquet"]


class Handler(BaseHTTPRequestHandler):
    """Supports only GET, and injects the faults that the server's attributes select."""

    def do_GET(self):
        server = self.server
        server.paths.append(self.path)
        if server.error_status:
            self.send_error(server.error_status)
            return
        body = server.data
        requested_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if requested_range and server.supports_ranges:
            start = int(requested_range[1])
            last = int(requested_range[2] or len(server.data) - 1)
            body = server.data[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{last}/{len(server.data)}")
        else:
            self.send_response(200)
        if server.sends_length:
            self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{len(server.paths) if server.changes_etag else 0}"')
        self.end_headers()
        if server.remaining_drops and len(body) > 100_000:
            server.remaining_drops -= 1
            body = body[:90_000]
        server.bytes_sent += len(body)
        self.wfile.write(body)

    def log_message(self, *message):
        pass


class Server(ThreadingHTTPServer):
    supports_ranges = True
    sends_length = True
    changes_etag = False
    error_status = None
    remaining_drops = 0
    bytes_sent = 0

    def serve_file(self, path, query=""):
        """Serve the content of `path` at every URL, and return a shard for it."""
        self.data = path.read_bytes()
        self.paths = []
        url = f"http://127.0.0.1:{self.server_port}/{path.name}{query}"
        return Shard(File(normalize_url(url), url, len(self.data), '"0"'), detect_format(url))

    def handle_error(self, *request):
        """Ignore disconnections: a reader closes its connection once it has the bytes that it needs."""


@pytest.fixture
def server():
    with serve_in_thread(Server(("127.0.0.1", 0), Handler)) as server:
        yield server


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    write_jsonl(directory / "a.jsonl.zst", TABLE.to_pylist())
    write_parquet(directory / "a.parquet", TABLE, row_group_size=15_000)
    return directory


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """Lower the thresholds, so that the shards are prefetched, read in ranges and spooled to a file."""
    monkeypatch.setattr(base, "STREAM_REQUEST_BYTES", 2**16)
    monkeypatch.setattr(parquet, "SMALL_FILE_BYTES", 2**16)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_BYTES", 2**17)


def assert_reads_all_rows(shard, path):
    batches, digest = read_in_spans(shard, 1)
    assert pa.Table.from_batches(rows.batch for rows in batches).equals(TABLE)
    assert digest == compute_content_hash(make_shard(path))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sends_length", [True, False])
@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_resumes_after_a_dropped_connection(
    server, shard_directory, name, supports_ranges, sends_length
):
    server.supports_ranges = supports_ranges
    server.sends_length = sends_length
    server.remaining_drops = 2
    assert_reads_all_rows(server.serve_file(shard_directory / name), shard_directory / name)
    assert server.remaining_drops == 0


@pytest.mark.parametrize("name", NAMES)
def test_signed_url_of_unknown_size_is_sent_unmodified(server, shard_directory, name):
    server.sends_length = False
    url = server.serve_file(
        shard_directory / name, "?X-Amz-Credential=a%2Fb%3D&X-Amz-Signature=c%2Bd"
    ).file.access_url
    assert_reads_all_rows(make_shard(url), shard_directory / name)
    assert set(server.paths) == {f"/{name}?X-Amz-Credential=a%2Fb%3D&X-Amz-Signature=c%2Bd"}


def test_parquet_is_downloaded_once_besides_its_footer(server, shard_directory):
    shard = server.serve_file(shard_directory / "a.parquet")
    assert read_shards(shard).table.equals(TABLE)
    assert server.bytes_sent <= shard.file.size + 2**16


def test_parquet_is_not_split_if_ranges_are_ignored(server, shard_directory):
    shard = server.serve_file(shard_directory / "a.parquet")
    assert len(split_shard(shard, 1)) == 3
    server.supports_ranges = False
    assert split_shard(shard, 1) == []


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("fault", "error", "cause"),
    [
        ({"error_status": 403}, StorageError, "403"),
        ({"error_status": 404}, NotFoundError, "does not exist"),
        ({"remaining_drops": 999, "supports_ranges": False}, StorageError, "Cannot read"),
        ({"remaining_drops": 1, "changes_etag": True}, StorageError, "changed while"),
    ],
)
def test_storage_fault_raises_storage_error_without_the_signature(
    server, shard_directory, monkeypatch, name, fault, error, cause
):
    monkeypatch.setattr(retry, "RETRY_TIMEOUT", 0.3)
    vars(server).update(fault)
    with pytest.raises(error, match=cause) as exception_info:
        read_shards(server.serve_file(shard_directory / name, "?X-Amz-Signature=SECRET"))
    assert "SECRET" not in str(exception_info.value)


@pytest.mark.parametrize("name", NAMES)
def test_file_shorter_than_listed_raises_storage_error(shard_directory, name):
    file = stat_file(str(shard_directory / name))
    with pytest.raises(StorageError, match="changed while"):
        read_shards(Shard(replace(file, size=file.size + 1), detect_format(name)))


def test_closing_a_stream_stops_its_prefetch_thread(server, tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(b"<html>" * 5_000_000)
    with pytest.raises(BadShardError, match="HTML"):
        read_shards(server.serve_file(path))
    assert not [thread for thread in threading.enumerate() if "read-ahead" in thread.name]


@pytest.mark.parametrize("name", NAMES)
def test_any_fsspec_url_is_read(shard_directory, tmp_path, name):
    url = f"memory://{tmp_path.name}/{name}"
    fsspec.filesystem("memory").pipe_file(url, (shard_directory / name).read_bytes())
    assert_reads_all_rows(make_shard(url), shard_directory / name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("request_bytes", [2**16, 2**23])
def test_s3_objects_are_read_directly_and_presigned(
    s3, bucket, shard_directory, monkeypatch, name, request_bytes
):
    monkeypatch.setattr(base, "STREAM_REQUEST_BYTES", request_bytes)
    url = f"{bucket}/lang=caf\u00e9 1/{name}"
    s3.pipe_file(url, (shard_directory / name).read_bytes())
    assert_reads_all_rows(make_shard(url), shard_directory / name)
    assert_reads_all_rows(make_shard(s3.url(url)), shard_directory / name)


def test_object_replaced_during_a_read_raises(s3, bucket):
    url = f"{bucket}/a.jsonl"
    s3.pipe_file(url, b"a" * 2**20)
    stream = download.stream_file(stat_file(url))
    next(stream)
    s3.pipe_file(url, b"b" * 2**20)
    with pytest.raises(StorageError, match=r"pre-?conditions?"):
        list(stream)
