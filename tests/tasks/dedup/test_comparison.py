"""Comparing hashes: linear requests, bounded partitions, and results that do not depend on the workers."""

import errno
import os
import random
from collections import Counter

import numpy as np
import pytest

from shardmill.errors import CorruptionError, DiskFullError
from shardmill.storage.store import Store
from shardmill.table import hash_files
from shardmill.table.records import HashRange
from shardmill.tasks.dedup import candidates, comparison, keys, spill, unique
from shardmill.tasks.dedup.hash_file_table import HashFileTable
from shardmill.tasks.report import RunFailedError
from tests.support.effort import get_repeat_count
from tests.support.in_process import InProcessCluster, ingest
from tests.support.ingestion import read_ids, write_ids

pytestmark = pytest.mark.integration

KEEP_FIRST = {"column": "id", "keep": "first"}
PARTITION_SIZE = 200


@pytest.fixture(autouse=True)
def limit_task_size(monkeypatch):
    monkeypatch.setattr(unique, "HASHES_PER_TASK", PARTITION_SIZE)
    monkeypatch.setattr(hash_files, "_ENTRIES_PER_BUCKET", 4)


@pytest.fixture
def hash_requests(monkeypatch):
    """The names of the files in `hashes/` that were read or written, once for each request."""
    names = []

    def record_requests(method):
        def send_request(store, name, *arguments, **options):
            if name.startswith("hashes/"):
                names.append(name)
            return method(store, name, *arguments, **options)

        return send_request

    for method_name in ("read", "read_range", "write"):
        monkeypatch.setattr(Store, method_name, record_requests(getattr(Store, method_name)))
    return names


@pytest.fixture
def spilled_counts(monkeypatch):
    """The number of entries in each write to a worker's disk."""
    counts = []
    write_entries = spill._write_entries

    def record_write(descriptor, entry_offset, entries):
        counts.append(len(entries))
        write_entries(descriptor, entry_offset, entries)

    monkeypatch.setattr(spill, "_write_entries", record_write)
    return counts


def write_shards(directory, ids):
    for start in range(0, len(ids), PARTITION_SIZE):
        write_ids(directory / f"{start:06}.jsonl", ids[start : start + PARTITION_SIZE])
    return directory


def write_hash_files(store, values, new_count):
    """Store one file for each partition's worth of `values`. The last `new_count` values are new."""
    old_ranges = {}
    new_ranges = {}
    for start in range(0, len(values), PARTITION_SIZE):
        entries = keys.hash_keys(map(keys.encode_key, values[start : start + PARTITION_SIZE]))
        entries["row"] = range(len(entries))
        file_id = hash_files.write_hashes(store, keys.sort_entries(entries))
        new_ranges[file_id] = (HashRange(file_id, 0, len(entries)),)
        if start < len(values) - new_count:
            old_ranges[file_id] = new_ranges[file_id]
    return HashFileTable.from_ranges(old_ranges, new_ranges, new_ranges.keys() - old_ranges.keys())


def compare_files(store, files, parallelism=2):
    return comparison.compare_hash_files(store, files, InProcessCluster(parallelism), PARTITION_SIZE)


def test_ten_times_the_rows_take_at_most_twelve_times_the_requests(tmp_path, hash_requests):
    request_counts = []
    for row_count in (5 * PARTITION_SIZE, 50 * PARTITION_SIZE):
        ids = random.Random(0).choices(range(4 * row_count), k=row_count)
        hash_requests.clear()
        dataset = tmp_path / f"out-{row_count}"
        ingest(write_shards(tmp_path / f"raw-{row_count}", ids), to=dataset, unique=KEEP_FIRST)
        request_counts.append(len(hash_requests))
        assert read_ids(dataset) == list(dict.fromkeys(ids))
    assert request_counts[1] <= 12 * request_counts[0], request_counts


@pytest.mark.parametrize("distinct_count", [10**9, 2000])
def test_partitions_and_results_are_bounded(tmp_path, monkeypatch, spilled_counts, distinct_count):
    def record_partition(entries):
        partition_sizes.append(len(entries))
        return keys.sort_entries(entries)

    partition_sizes = []
    monkeypatch.setattr(comparison, "sort_entries", record_partition)
    store = Store(tmp_path)
    values = random.Random(0).choices(range(distinct_count), k=30 * PARTITION_SIZE)
    files = write_hash_files(store, values, len(values))
    results = list(compare_files(store, files))
    result_sizes = [len(result.duplicate_rows) for result in results]
    assert sum(result_sizes) == len(values) - len(set(values))
    assert sum(partition_sizes) == sum(spilled_counts) == len(values)
    # A partition ends with the bucket, and a batch with the file, that takes it past the target size.
    assert max(partition_sizes + spilled_counts + result_sizes) < 2 * PARTITION_SIZE
    assert {path.stem for path in tmp_path.glob("hashes/*")} == set(files.file_ids)


def test_small_append_reads_each_file_once_and_writes_nothing(tmp_path, hash_requests, spilled_counts):
    store = Store(tmp_path)
    files = write_hash_files(store, [*range(20 * PARTITION_SIZE), 7, -1, 3000], new_count=3)
    hash_requests.clear()
    [result] = compare_files(store, files, parallelism=16)
    assert sorted(result.duplicate_rows) == [0, 2]
    assert (len(hash_requests), spilled_counts) == (len(files.file_ids), [])


def test_large_append_spills_few_old_entries(tmp_path, spilled_counts):
    store = Store(tmp_path)
    old_count = 40 * PARTITION_SIZE
    new_count = 4 * PARTITION_SIZE
    files = write_hash_files(store, [*range(old_count), *range(10 - new_count, 10)], new_count)
    assert sum(len(result.duplicate_rows) for result in compare_files(store, files)) == 10
    # Each task has two partitions, so its Bloom filter passes 2/128 of the old entries.
    assert new_count < sum(spilled_counts) < new_count + old_count // 32


def test_false_positives_report_no_duplicates_among_unchanged_files(tmp_path, monkeypatch):
    monkeypatch.setattr(candidates, "get_bits", lambda _, indices: np.ones(len(indices), bool))
    store = Store(tmp_path)
    new_count = 3 * PARTITION_SIZE
    files = write_hash_files(store, [*range(-200, 0), *range(-200, 0), *range(new_count)], new_count)
    assert sum(result.value_count for result in compare_files(store, files, parallelism=1)) == 0


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 24)])
def test_damaged_tie_file_is_detected_and_others_are_deleted(tmp_path, damage):
    store = Store(tmp_path)
    files = write_hash_files(store, [*range(500)] * 2, new_count=1000)
    results = compare_files(store, files, parallelism=1)
    next(results)
    damage(next(path for path in tmp_path.glob("hashes/*") if path.stem not in files.file_ids))
    with pytest.raises(CorruptionError):
        list(results)
    assert {path.stem for path in tmp_path.glob("hashes/*")} == set(files.file_ids)


def test_full_temporary_directory_is_named(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store = Store(tmp_path)
    files = write_hash_files(store, range(1000), new_count=1000)
    monkeypatch.setattr(spill.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(spill.os, "pwrite", raise_disk_full)
    with pytest.raises(DiskFullError, match=f"{tmp_path}: "):
        list(compare_files(store, files))


@pytest.mark.parametrize("seed", range(get_repeat_count(1, 20)))
@pytest.mark.parametrize("parallelism", [1, 3, 64])
def test_append_and_replacement_keep_first_occurrences(tmp_path, seed, parallelism):
    generator = random.Random(seed)
    ids_by_shard = {}
    for shard_indices in (range(4), range(4, 8), (0, 2)):
        for index in shard_indices:
            ids_by_shard[index] = generator.choices(range(1500), k=generator.randrange(150, 400))
            write_ids(tmp_path / f"raw/{index}.jsonl", ids_by_shard[index])
        ingest(
            tmp_path / "raw", to=tmp_path / "out", unique=KEEP_FIRST, cluster=InProcessCluster(parallelism)
        )
        all_ids = [row_id for ids in ids_by_shard.values() for row_id in ids]
        assert read_ids(tmp_path / "out") == list(dict.fromkeys(all_ids))


@pytest.mark.parametrize("parallelism", [1, 64])
def test_error_names_earliest_repeated_values(tmp_path, parallelism):
    ids = random.Random(0).choices(range(1000), k=1000)
    repeated_ids = [row_id for row_id, count in Counter(ids).items() if count > 1]
    examples = "".join(rf"\n  {row_id} is in .*" for row_id in repeated_ids[:3])
    with pytest.raises(RunFailedError, match=f" {len(repeated_ids)} of its values repeat:{examples}"):
        ingest(
            write_shards(tmp_path / "raw", ids),
            to=tmp_path / "out",
            unique="id",
            cluster=InProcessCluster(parallelism),
        )
