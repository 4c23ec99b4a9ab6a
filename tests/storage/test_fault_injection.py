"""Inject a fault at each S3 request in turn. An operation must succeed normally, or fail without effect.

The fault types rotate among the requests. `make test-full` injects several at every request, and
SHARDMILL_REPEAT_COUNT=20 injects all of them.
"""

import os
import random
import uuid
from itertools import count

import pytest

from shardmill.errors import ShardmillError, StorageError
from shardmill.format.root_lookup import find_root
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.storage.backends import base, native_s3
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from shardmill.tasks.readers import parquet
from shardmill.threads import map_concurrently
from tests.support import loading
from tests.support.effort import get_repeat_count
from tests.support.fault_proxy import S3_CODES
from tests.support.ingestion import read_ids, run_cli
from tests.support.shards import encode_jsonl, write_parquet
from tests.support.versions import commit_source, wait_for_clock_tick

REQUEST_TIMEOUT = (400, "RequestTimeout")
TRANSIENT_FAULTS = ["drop", "lost", "cut", REQUEST_TIMEOUT, 408, 409, 429, 500, 502, 503, 504]
FAULTS = [*TRANSIENT_FAULTS, *(status for status in S3_CODES if status not in TRANSIENT_FAULTS)]
FAULTS_PER_REQUEST = min(get_repeat_count(1, 3), len(FAULTS))

pytestmark = [pytest.mark.integration, pytest.mark.timeout(400 * FAULTS_PER_REQUEST)]


def select_request_indices(request_count):
    """The last requests commit, so all are selected. By default, a sample of the earlier ones suffices."""
    if FAULTS_PER_REQUEST > 1:
        return range(request_count)
    return [index for index in range(request_count) if index >= request_count - 20 or index % 5 == 0]


def run_with_fault(proxy, operation, target, request_index, fault):
    """Return the result or the error of `operation(target)`, with `fault` at one of its requests."""
    request_indices = count()
    faulted_requests = []

    def select_fault(method, path):
        if next(request_indices) != request_index:
            return None
        faulted_requests.append((method, path))
        return fault

    proxy.select_fault = select_fault
    try:
        outcome = operation(target)
    except ShardmillError as error:
        outcome = error
    assert faulted_requests, f"{fault} was not injected, since request {request_index} was never sent"
    [(method, path)] = faulted_requests
    # A response to HEAD has no body, so there the client cannot tell that a status 400 is a timeout.
    must_succeed = fault in TRANSIENT_FAULTS and (fault, method) != (REQUEST_TIMEOUT, "HEAD")
    if must_succeed and isinstance(outcome, ShardmillError):
        pytest.fail(f"{fault} at {method} {path} was not retried successfully: {outcome}")
    return outcome


def sweep_faults(proxy, create_target, operation):
    """Yield a new target and the outcome of `operation` on it: without a fault, and then with each fault."""
    target = create_target()
    proxy.requests.clear()
    result = operation(target)
    request_count = len(proxy.requests)
    assert request_count > 8
    yield target, result
    for request_index in select_request_indices(request_count):
        for offset in range(FAULTS_PER_REQUEST):
            fault = FAULTS[(request_index * FAULTS_PER_REQUEST + offset) % len(FAULTS)]
            target = create_target()
            yield target, run_with_fault(proxy, operation, target, request_index, fault)


def copy_dataset(url):
    source = Store(url)
    copy = Store(f"{url}-{uuid.uuid4().hex}")
    list(map_concurrently(lambda name: copy.write(name, [source.read(name)]), source.list()))
    return copy.url


def test_ingest_publishes_atomically(ingest, s3, bucket, proxy, tmp_path, monkeypatch):
    def upload_shard(name, ids):
        s3.pipe_file(f"{bucket}/raw/{name}", encode_jsonl({"id": row_id} for row_id in ids))

    monkeypatch.setattr(base, "STREAM_REQUEST_BYTES", 4096)
    monkeypatch.setattr(parquet, "SMALL_FILE_BYTES", 0)
    for name, ids in {"kept.jsonl": [0], "changed.jsonl": [1], "gone.jsonl": [2], "old.jsonl": [3]}.items():
        upload_shard(name, ids)
    ingest(f"{bucket}/raw", to=f"{bucket}/data")
    upload_shard("changed.jsonl", [10])
    upload_shard("large.jsonl", range(100, 900))
    s3.rm(f"{bucket}/raw/gone.jsonl")
    s3.mv(f"{bucket}/raw/old.jsonl", f"{bucket}/raw/renamed.jsonl")
    s3.put_file(write_parquet(tmp_path / "t.parquet", {"id": [20]}), f"{bucket}/raw/t.parquet")
    settings = {"max_rejected_shards": 3, "max_rejected_rows": "0.1%", "prune": True}

    def update_dataset(url):
        return ingest(f"{bucket}/raw", to=url, options=proxy.options, **settings)

    for url, outcome in sweep_faults(proxy, lambda: copy_dataset(f"{bucket}/data"), update_dataset):
        if isinstance(outcome, Exception):
            assert (find_root(Store(url)).version, read_ids(url)) == (1, [1, 2, 0, 3]), outcome
        else:
            assert (outcome.version, read_ids(url)) == (2, [10, 0, 3, *range(100, 900), 20])


def test_gc_keeps_retained_versions_and_reports_only_deleted_files(bucket, proxy):
    def create_three_versions():
        store = Store(f"{bucket}/{uuid.uuid4().hex}")
        for row_id in range(3):
            commit_source(store, [row_id], replace=True)
        return store

    def run_gc(store):
        return collect_garbage(Store(store.url, proxy.options), "0")

    # Created in advance, so that the test waits for the store's clock only once.
    stores = [create_three_versions() for _ in range(1 + 25 * FAULTS_PER_REQUEST)]
    wait_for_clock_tick(stores[0])

    for store, outcome in sweep_faults(proxy, stores.pop, run_gc):
        root = find_root(store)
        for version in (1, 2, 3):
            assert root.has_expired(version) or read_ids(store.url, version) == [version - 1]
        assert read_ids(store.url) == [2]
        assert isinstance(outcome, Exception) or store.list().keys().isdisjoint(outcome.files)


@pytest.mark.parametrize("in_place", [False, True])
def test_epoch_yields_the_same_batches_or_raises(s3, bucket, proxy, tmp_path, monkeypatch, in_place):
    monkeypatch.setattr(native_s3, "_COOLDOWN_SECONDS", 0)
    url = f"{bucket}/data"
    if in_place:
        for name, ids in {"a": range(30), "b": range(30, 60)}.items():
            path = write_parquet(tmp_path / "t.parquet", {"id": ids}, row_group_size=20)
            s3.put_file(path, f"{url}/{name}.parquet")
    else:
        loading.write_numbered_dataset(url, 60)
        loading.write_numbered_dataset(url, 60, first_id=60)

    def read_epoch(url):
        dataset = StreamingDataset(url, shuffle=True, cache_size=0, storage_options=proxy.options)
        return loading.collect_ids(StreamingDataLoader(dataset, 16))

    expected, *outcomes = [outcome for _, outcome in sweep_faults(proxy, lambda: url, read_epoch)]
    assert sorted(loading.flatten(expected)) == list(range(60 if in_place else 120))
    assert all(isinstance(outcome, Exception) or outcome == expected for outcome in outcomes)


def test_throttling_within_a_large_shard_rejects_nothing(ingest, s3, bucket, proxy, tmp_path):
    rng = random.Random(0)
    rows = [{"id": row_id, "text": rng.randbytes(400).hex()} for row_id in range(12_000)]
    s3.pipe_file(f"{bucket}/a.jsonl", encode_jsonl(rows))
    get_indices = count()

    def throttle_second_get(method, path):
        if method == "GET" and "a.jsonl" in path and next(get_indices) == 1:
            return 503
        return None

    proxy.select_fault = throttle_second_get
    ingest(f"{bucket}/a.jsonl", to=tmp_path, options=proxy.options, max_rejected_shards=3)
    assert read_ids(tmp_path) == list(range(12_000))
    assert next(get_indices) == 3  # Two ranges, and the retry.


@pytest.mark.parametrize("status", [403, 404])
def test_unreadable_shard_fails_the_run_despite_reject_limits(ingest, s3, bucket, proxy, tmp_path, status):
    for name in "ab":
        s3.pipe_file(f"{bucket}/raw/{name}.jsonl", encode_jsonl([{"id": 1}]))
    proxy.select_fault = lambda method, path: status if "a.jsonl" in path else None
    with pytest.raises(StorageError, match=r"a\.jsonl"):
        ingest(f"{bucket}/raw", to=tmp_path, options=proxy.options, max_rejected_shards=3)
    assert any("a.jsonl" in path for _, path in proxy.requests)


def test_dropped_region_lookup_does_not_fail_a_read(bucket, proxy, monkeypatch):
    Store(bucket).write("file", [b"0123456789"])
    monkeypatch.setattr(native_s3, "_is_amazon", lambda endpoint: True)
    proxy.select_fault = lambda method, path: "drop" if method == "HEAD" else None
    assert Store(bucket, proxy.options).read_range("file", 2, 3).to_pybytes() == b"234"
    assert {method for method, _ in proxy.requests} == {"HEAD", "GET"}


def test_gc_reports_keys_whose_deletion_is_denied(bucket, proxy):
    store = Store(f"{bucket}/data")
    commit_source(store, [1])
    [chunk] = store.list("chunks")
    commit_source(store, [2], replace=True)
    wait_for_clock_tick(store)
    body = f"<DeleteResult><Error><Key>data/{chunk}</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    proxy.select_fault = lambda method, path: (200, body) if "delete" in path else None

    report = collect_garbage(Store(store.url, proxy.options), "0")
    assert report.failed == {chunk: "AccessDenied"}
    assert chunk not in report.files

    environment = os.environ | {"AWS_ENDPOINT_URL": proxy.options["endpoint_url"]}
    process = run_cli("gc", store.url, "--retention", "0", env=environment)
    assert process.returncode == 1
    assert f"Failed to delete 1 file of {store.url}: {chunk} (AccessDenied)" in process.stderr
