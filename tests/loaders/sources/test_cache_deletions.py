"""Eviction of deleted rows from a node's cache."""

import gc
import multiprocessing
import os
from contextlib import contextmanager

import pyarrow.compute as pc
import pytest

from shardmill.format import block
from shardmill.format.version import Version
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.storage.cache_directory import CacheDirectory
from shardmill.storage.store import Store
from shardmill.table.gc import collect_garbage
from tests.support.in_process import delete, ingest
from tests.support.shards import write_jsonl
from tests.support.versions import wait_for_clock_tick

pytestmark = pytest.mark.integration

SHARD_ROW_COUNT = 20
DELETED_KEY = "key-0003"
PROCESS_TIMEOUT = 60


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


def append_shard(url, tmp_path, shard_index):
    """Ingest one uncompressed chunk. `text` is long enough for the chunk to have an outline of `key`."""
    ids = range(shard_index * SHARD_ROW_COUNT, (shard_index + 1) * SHARD_ROW_COUNT)
    rows = [{"key": f"key-{row_id:04}", "text": f"text {row_id} " * 2000} for row_id in ids]
    ingest(write_jsonl(tmp_path / f"raw/{shard_index}.jsonl", rows), to=url, compression="none")
    return url


@pytest.fixture
def url(bucket, tmp_path, monkeypatch):
    """Version 2 of a dataset of two chunks. The first holds DELETED_KEY."""
    monkeypatch.setattr(block, "BLOCK_BYTES", 100_000)  # Only a chunk of several blocks has an outline.
    append_shard(f"{bucket}/data", tmp_path, 0)
    return append_shard(f"{bucket}/data", tmp_path, 1)


def read_epoch(dataset):
    """Return the number of bytes that one pass downloads."""
    loader = StreamingDataLoader(dataset, 8)
    assert sum(len(batch["key"]) for batch in loader) == len(dataset)
    return loader.stats()["bytes_fetched"]


def run_job(url, cache_dir, **options):
    """Read one epoch and free the dataset. Return the number of bytes downloaded."""
    fetched_bytes = read_epoch(StreamingDataset(url, cache_dir=cache_dir, **options))
    gc.collect()
    return fetched_bytes


def serve_epochs(url, cache_dir, connection):
    dataset = StreamingDataset(url, cache_dir=cache_dir)
    while connection.recv():
        connection.send(read_epoch(dataset))


@contextmanager
def start_job(url, cache_dir):
    """Yield a function that reads an epoch in another process, which is killed on exit."""

    def read_remote_epoch():
        connection.send(True)
        assert connection.poll(PROCESS_TIMEOUT)
        return connection.recv()

    connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=serve_epochs, args=(url, cache_dir, child_connection)
    )
    process.start()
    try:
        read_remote_epoch()
        yield read_remote_epoch
    finally:
        process.kill()
        process.join()


def count_entries_with_deleted_key(cache_dir):
    return sum(DELETED_KEY.encode() in path.read_bytes() for path in cache_dir.glob("*/*.entry"))


def test_new_version_evicts_old_blocks_outlines_and_selections_but_not_shared_chunks(url, cache_dir):
    run_job(url, cache_dir)
    assert count_entries_with_deleted_key(cache_dir) == 1
    run_job(url, cache_dir, columns=["key"], filter=pc.field("key") != "key-0001")
    assert count_entries_with_deleted_key(cache_dir) == 2
    old_version = Version.open(url)
    selection_pattern = f"*/*-{old_version.root.commit}-*.entry"
    assert list(cache_dir.glob(selection_pattern))
    shared_chunk_id = old_version.index.chunks["id"][1].as_py()
    shared_entries = {path: path.stat().st_mtime_ns for path in cache_dir.glob(f"*/*-{shared_chunk_id}-*")}

    delete(url, "key", DELETED_KEY)
    wait_for_clock_tick(Store(url))
    collect_garbage(Store(url), "0")
    for _ in StreamingDataLoader(StreamingDataset(url, cache_dir=cache_dir), 8):
        assert count_entries_with_deleted_key(cache_dir) == 0
    assert not list(cache_dir.glob(selection_pattern))
    assert shared_entries
    assert {path: path.stat().st_mtime_ns for path in shared_entries} == shared_entries


@pytest.mark.parametrize("next_dataset", ["same", "other"])
@pytest.mark.usefixtures("each_executor")
def test_old_version_stays_cached_until_its_job_ends(url, bucket, cache_dir, tmp_path, next_dataset):
    with start_job(url, cache_dir) as read_old_epoch:
        delete(url, "key", DELETED_KEY)
        run_job(url, cache_dir)
        assert read_old_epoch() == 0
    assert count_entries_with_deleted_key(cache_dir) == 1
    run_job(url if next_dataset == "same" else append_shard(f"{bucket}/other", tmp_path, 9), cache_dir)
    assert count_entries_with_deleted_key(cache_dir) == 0
    assert run_job(url, cache_dir) == 0


@pytest.mark.usefixtures("each_executor")
def test_end_of_a_pass_evicts_rows_of_a_job_that_ended_during_it(url, cache_dir):
    with start_job(url, cache_dir):
        delete(url, "key", DELETED_KEY)
        batches = iter(StreamingDataLoader(StreamingDataset(url, cache_dir=cache_dir), 8))
        next(batches)
    assert count_entries_with_deleted_key(cache_dir) == 1
    list(batches)
    assert count_entries_with_deleted_key(cache_dir) == 0


@pytest.mark.usefixtures("each_executor")
def test_purge_keeps_the_chunks_of_a_job_on_a_later_version(url, cache_dir, tmp_path):
    old_dataset = StreamingDataset(url, cache_dir=cache_dir)
    deletion_version = delete(url, "key", DELETED_KEY).version
    append_shard(url, tmp_path, 2)
    with start_job(url, cache_dir) as read_newest_epoch:
        read_epoch(old_dataset)
        run_job(url, cache_dir, version=deletion_version)
        assert read_epoch(old_dataset) == 0
        del old_dataset
        gc.collect()
        run_job(url, cache_dir, version=deletion_version)
        assert count_entries_with_deleted_key(cache_dir) == 0
        assert read_newest_epoch() == 0


def test_rows_that_an_old_version_caches_after_a_purge_are_evicted_again(url, cache_dir):
    delete(url, "key", DELETED_KEY)
    run_job(url, cache_dir)
    run_job(url, cache_dir, version=2)
    assert count_entries_with_deleted_key(cache_dir) == 1
    assert run_job(url, cache_dir) == 0
    assert count_entries_with_deleted_key(cache_dir) == 0


def test_corrupt_file_list_does_not_prevent_the_purge(url, bucket, cache_dir, tmp_path):
    with start_job(url, cache_dir):
        delete(url, "key", DELETED_KEY)
        run_job(url, cache_dir)
    [file_list_path] = cache_dir.glob("*/*-0000000000000000.entry")
    os.truncate(file_list_path, 5)
    run_job(append_shard(f"{bucket}/other", tmp_path, 9), cache_dir)
    assert count_entries_with_deleted_key(cache_dir) == 0


@pytest.mark.usefixtures("use_threads")
def test_entries_are_surveyed_only_for_a_purge(url, cache_dir, monkeypatch):
    def record_survey(self):
        surveyed_paths.append(self.path)
        return survey(self)

    run_job(url, cache_dir)
    surveyed_paths, survey = [], CacheDirectory.list_entries
    monkeypatch.setattr(CacheDirectory, "list_entries", record_survey)
    with start_job(url, cache_dir):
        run_job(url, cache_dir)
        delete(url, "key", DELETED_KEY)
        run_job(url, cache_dir)
    assert surveyed_paths == []
    for _ in range(3):
        run_job(url, cache_dir)
    assert len(surveyed_paths) == 1
