"""The behaviour that shardmill requires of a store, tested on each backend."""

import gzip
import json
import random
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import pytest
from azure.storage.blob import BlobClient, ContentSettings

from shardmill.errors import DatasetError, NotFoundError, StorageError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.storage.backends import base
from shardmill.storage.download import stream_file
from shardmill.storage.listing import find_file, stat_file, walk_directory
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.tasks.maintenance.verify import verify_dataset
from shardmill.threads import map_concurrently
from tests.storage.cloud_emulators import (
    run_azurite,
    run_gcs_emulator,
    run_hub_server,
    run_precondition_proxy,
    run_transcoding_proxy,
)
from tests.support.in_process import InProcessCluster, ingest
from tests.support.ingestion import read_ids, run_cli, write_ids
from tests.support.loading import collect_ids, flatten
from tests.support.servers import run_web_server
from tests.support.shards import encode_jsonl, write_bytes, write_parquet
from tests.support.versions import wait_for_clock_tick

pytestmark = pytest.mark.integration

WRITABLE_STORE_TYPES = ["disk", "s3", "az", "gs"]


class StoreUnderTest(NamedTuple):
    url: str
    options: dict | None
    write_file: Callable[[str, bytes], object]


@pytest.fixture(scope="module")
def get_server_options(tmp_path_factory):
    """A function that returns an emulator's storage options, and starts it on first use."""
    launchers = {
        "az": run_azurite,
        "plain gs": run_gcs_emulator,
        "gs": lambda _: run_precondition_proxy(get_options("plain gs")),
    }

    @cache
    def get_options(server_name):
        return stack.enter_context(launchers[server_name](tmp_path_factory.mktemp("server")))

    with ExitStack() as stack:
        yield get_options


@pytest.fixture
def hub(tmp_path):
    with run_hub_server(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def target(request, get_server_options, tmp_path):
    store_type = request.param
    if store_type == "hf":
        return StoreUnderTest(
            "hf://datasets/org/name",
            request.getfixturevalue("hub").options,
            lambda name, data: write_bytes(tmp_path / "hub/main" / name, data),
        )
    options = None
    if store_type == "disk":
        url = str(tmp_path / "store")
    elif store_type == "s3":
        url = request.getfixturevalue("bucket")
    else:
        url = f"{store_type}://bucket/{uuid.uuid4().hex}"
        options = get_server_options(store_type)
    return StoreUnderTest(url, options, lambda name, data: Store(url, options).write(name, [data]))


every_store = pytest.mark.parametrize("target", [*WRITABLE_STORE_TYPES, "hf"], indirect=True)
writable_stores = pytest.mark.parametrize("target", WRITABLE_STORE_TYPES, indirect=True)


@every_store
def test_files_are_listed_and_read_and_have_change_tokens(target):
    data = random.Random(0).randbytes(100_000)
    files = {"a.bin": data, "a b/é=1/c+d.bin": b"deep", "ab.bin": b"x"}
    for name, content in files.items():
        target.write_file(name, content)
    listed = {"/".join(parts): file for parts, file in walk_directory(target.url, target.options)}
    assert {name: b"".join(stream_file(file)) for name, file in listed.items()} == files
    assert {name: file.url for name, file in listed.items()} == {
        name: f"{target.url}/{name}" for name in files
    }
    assert stat_file(f"{target.url}/a.bin", target.options).change_token == listed["a.bin"].change_token != ""
    assert stat_file(f"{target.url}/a b", target.options).is_directory
    assert find_file(f"{target.url}/a", target.options) is None
    store = Store(target.url, target.options)
    assert store.read_range("a.bin", 7, 20).to_pybytes() == data[7:27]
    assert store.read_range("a.bin", 99_990, 20).to_pybytes() == data[-10:]
    with pytest.raises(NotFoundError):
        store.read("missing")
    target.write_file("ab.bin", b"y")
    assert stat_file(f"{target.url}/ab.bin", target.options).change_token != listed["ab.bin"].change_token


@writable_stores
def test_create_succeeds_for_one_concurrent_writer(target):
    store = Store(target.url, target.options)
    was_created = list(map_concurrently(lambda writer: store.create("root", b"%d" % writer), range(8)))
    assert sum(was_created) == 1
    assert int(store.read("root")) == was_created.index(True)
    assert store.delete(["root", "missing"]) == {}
    assert store.list() == {}


@writable_stores
def test_dataset_supports_ingest_gc_verify_and_loading(target, tmp_path):
    url = f"{target.url}/data"
    options = target.options
    run_ingest = partial(
        ingest, f"{target.url}/raw", to=url, options=options, unique={"column": "id", "keep": "first"}
    )
    for row_count in (50, 100):
        target.write_file("raw/a.jsonl", encode_jsonl([{"id": index % 90} for index in range(row_count)]))
        run_ingest()
    assert not run_ingest().published

    store = Store(url, options)
    wait_for_clock_tick(store)
    assert collect_garbage(store, "0").versions_expired == [1]
    assert len(store.list("chunks")) == 1
    assert not verify_dataset(url, InProcessCluster(), options=options).damage

    dataset = StreamingDataset(url, shuffle=True, storage_options=options, cache_dir=tmp_path)
    assert sorted(flatten(collect_ids(StreamingDataLoader(dataset, 16)))) == list(range(90))


@every_store
def test_parquet_in_place_is_never_stale(target, tmp_path):
    for row_id in (1, 2):
        target.write_file("a.parquet", write_parquet(tmp_path / "a.parquet", {"id": [row_id]}).read_bytes())
        dataset = StreamingDataset(
            f"{target.url}/*.parquet", storage_options=target.options, cache_dir=tmp_path
        )
        assert list(dataset) == [{"id": row_id}]


def test_store_that_ignores_preconditions_is_rejected(get_server_options, tmp_path):
    with pytest.raises(DatasetError, match='ignores "write if absent"'):
        ingest(
            write_ids(tmp_path / "a.jsonl", [1]),
            to="gs://bucket/unsafe",
            options=get_server_options("plain gs"),
        )


@pytest.mark.parametrize("target", ["az"], indirect=True)
def test_ingest_between_clouds_leaks_no_credentials(target, hub, tmp_path):
    write_ids(tmp_path / "hub/main/a.jsonl", [1, 2])
    for name, options in (("from", hub.options), ("to", target.options)):
        (tmp_path / name).write_text(json.dumps(options))
    flags = ["--source-options", tmp_path / "from", "--storage-options", tmp_path / "to"]
    process = run_cli("ingest", "hf://datasets/org/name", "--to", target.url, *flags)
    assert process.stderr == ""
    assert "2 rows" in process.stdout
    assert not [request for request in hub.requests if "AccountKey" in str(request.headers)]
    store = Store(target.url, target.options)
    assert not [name for name in store.list() if b"hf_dummy" in store.read(name)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize("target", ["az", "gs"], indirect=True)
def test_shard_with_gzip_content_encoding_is_streamed(target, tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "STREAM_REQUEST_BYTES", 500)
    stored = gzip.compress(encode_jsonl([{"id": index} for index in range(500)]))
    assert len(stored) > 2 * base.STREAM_REQUEST_BYTES
    with ExitStack() as stack:
        options = target.options
        if target.url.startswith("gs"):
            target.write_file(name, stored)
            options = stack.enter_context(run_transcoding_proxy(options))
        else:
            path = f"{target.url.rpartition('/')[2]}/{name}"
            with BlobClient.from_connection_string(options["connection_string"], "bucket", path) as client:
                client.upload_blob(stored, content_settings=ContentSettings(content_encoding="gzip"))
        ingest(f"{target.url}/{name}", to=tmp_path, source_options=options)
        assert read_ids(tmp_path) == list(range(500))
        assert Store(target.url, options).read(name) == gzip.decompress(stored)
        with pytest.raises(StorageError, match="stored with `Content-Encoding: gzip`"):
            Store(target.url, options).read_range(name, 0, 10)


@pytest.mark.parametrize("operation", [Store.read, Store.stat, Store.list])
def test_status_403_from_gcs_is_not_retried(operation):
    with run_web_server(
        lambda request: (403, {}, b'{"error": {"code": 403, "message": "Denied"}}')
    ) as server:
        store = Store("gs://bucket", {"endpoint_url": server.url, "token": "anon", "project": "test"})
        with pytest.raises(StorageError, match="Denied"):
            operation(store, "file")
    paths = [request.path for request in server.requests]
    assert len(paths) == len(set(paths))


def test_hub_read_requests_exactly_its_range(hub, tmp_path):
    data = random.Random(0).randbytes(100_000)
    write_bytes(tmp_path / "hub/main/a.bin", data)
    store = Store("hf://datasets/org/name", hub.options)
    offsets = range(0, 100_000, 10_000)
    for offset in offsets:
        assert store.read_range("a.bin", offset, 1000).to_pybytes() == data[offset : offset + 1000]
    ranges = [request.headers["Range"] for request in hub.requests if "/resolve/" in request.path]
    assert ranges == [f"bytes={offset}-{offset + 999}" for offset in offsets]
    assert len(hub.requests) - len(ranges) < len(offsets)


def pop_downloads(hub):
    """Return the names of the files that were downloaded since the last call."""
    names = {request.path.rpartition("/")[2] for request in hub.requests if "/resolve/" in request.path}
    hub.requests.clear()
    return names


@pytest.mark.parametrize("source", ["", "/data", "/data/**/*.jsonl"])
def test_hub_ingest_downloads_only_changed_shards(hub, bucket, tmp_path, source):
    def run_ingest():
        return ingest(f"hf://datasets/org/name{source}", to=bucket, source_options=hub.options)

    write_ids(tmp_path / "hub/main/data/a.jsonl", [1])
    write_ids(tmp_path / "hub/main/data/more/b.jsonl", [2])
    assert (run_ingest().rows, pop_downloads(hub)) == (2, {"a.jsonl", "b.jsonl"})
    assert (run_ingest().published, pop_downloads(hub)) == (False, set())
    write_ids(tmp_path / "hub/main/data/a.jsonl", [7])
    run_ingest()
    assert (read_ids(bucket), pop_downloads(hub)) == ([7, 2], {"a.jsonl"})


@pytest.mark.parametrize("revision", ["v1", "refs%2Fconvert%2Fparquet", "refs/convert/parquet"])
def test_hub_revision_is_read_at_the_listed_commit(hub, tmp_path, revision):
    write_parquet(tmp_path / "hub/main/a.parquet", {"id": [0]})
    path = write_parquet(tmp_path / "hub" / revision.replace("/", "%2F") / "a.parquet", {"id": [1]})
    dataset = StreamingDataset(
        f"hf://datasets/org/name@{revision}", storage_options=hub.options, cache_size=0
    )
    write_parquet(path, {"id": [2]})
    assert list(dataset) == [{"id": 1}]


def test_private_repository_error_names_hf_token(hub, tmp_path):
    write_ids(tmp_path / "hub/main/a.jsonl", [1])
    with pytest.raises(NotFoundError, match="HF_TOKEN"):
        ingest("hf://datasets/org/name", to=tmp_path / "out", source_options=hub.options | {"token": False})
