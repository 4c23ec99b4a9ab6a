"""The unique column: failing on a duplicate, and dropping it."""

import datetime
import random

import numpy as np
import pyarrow as pa
import pytest

from shardmill.errors import CorruptionError, DatasetError
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table import hash_files
from shardmill.tasks.commit import publishing
from shardmill.tasks.dedup import keys, unique
from shardmill.tasks.report import RunFailedError
from tests.support.in_process import InProcessCluster, ingest
from tests.support.ingestion import read_ids, read_merged_manifest, read_rows, run_cli, write_ids
from tests.support.shards import write_jsonl, write_parquet

pytestmark = pytest.mark.integration

KEEP_FIRST = {"column": "id", "keep": "first"}


@pytest.fixture(autouse=True)
def limit_task_size(monkeypatch):
    monkeypatch.setattr(unique, "HASHES_PER_TASK", 40)
    monkeypatch.setattr(hash_files, "_ENTRIES_PER_BUCKET", 4)


@pytest.mark.parametrize(
    "make_value",
    [
        int,
        str,
        lambda number: b"%d" % number,
        lambda number: number / 4,
        lambda number: [number],
        datetime.date.fromordinal,
        lambda number: datetime.datetime.fromordinal(number + 700_000),
    ],
)
def test_single_duplicate_is_reported_with_its_sources(tmp_path, make_value):
    numbers = random.Random(0).sample(range(1, 10**4), 150)
    for start in range(5):
        write_parquet(
            tmp_path / f"raw/{start}.parquet", {"id": [make_value(number) for number in numbers[start::5]]}
        )
    ingest(tmp_path / "raw", to=tmp_path / "out", unique="id")
    write_parquet(tmp_path / "raw/new.parquet", {"id": [make_value(10**4), make_value(numbers[77])]})
    with pytest.raises(RunFailedError, match=r"1 of its values repeats:\n.*/2.parquet and again in .*/new"):
        ingest(tmp_path / "raw", to=tmp_path / "out", unique="id")


def test_nulls_are_ignored_and_frequent_value_counts_once(tmp_path, dataset_url):
    ingest(write_ids(tmp_path / "a.jsonl", [1, None, None]), to=dataset_url, unique="id")
    repetitive_source = write_ids(tmp_path / "b.jsonl", [7] * 500)
    with pytest.raises(RunFailedError, match=r"1 of its values repeats:\n  7 is in"):
        ingest(repetitive_source, to=dataset_url, unique="id")
    assert ingest(repetitive_source, to=f"{dataset_url}-2", unique=KEEP_FIRST).rows_duplicate == 499


def test_stored_hashes_survive_type_change(tmp_path):
    def append_values(name, values):
        source = write_jsonl(tmp_path / f"{name}.jsonl", [{"id": value} for value in values])
        return ingest(source, to=tmp_path / "out", unique=KEEP_FIRST, allow={"id": "type"}).rows_added

    assert append_values("a", [1, 2]) == 2
    assert append_values("b", [1.0, 0.5]) == 1
    assert append_values("c", ["1", 2, {"a": 1, "b": 2}]) == 2
    assert append_values("d", [{"b": 2, "a": 1}, "1", True]) == 1


def test_hashes_with_equal_high_half_are_distinct(tmp_path, monkeypatch):
    def hash_with_collisions(values):
        entries = hash_keys(values)
        entries["high"] &= 3 << 62
        return entries

    hash_keys = keys.hash_keys
    monkeypatch.setattr(keys, "hash_keys", hash_with_collisions)
    first_source, _ = (
        write_ids(tmp_path / f"raw/{number}.jsonl", range(20 * number, 20 * number + 30))
        for number in range(2)
    )
    ingest(tmp_path / "raw", to=tmp_path / "out", unique=KEEP_FIRST)
    write_ids(first_source, [45, 3])
    ingest(tmp_path / "raw", to=tmp_path / "out", unique=KEEP_FIRST)
    assert read_ids(tmp_path / "out") == [45, 3, *range(20, 45), *range(46, 50)]


def test_unique_applies_to_nested_field_and_existing_rows(tmp_path):
    ingest(write_jsonl(tmp_path / "a.jsonl", [{"meta": {"url": "a"}}]), to=tmp_path / "out")
    with pytest.raises(RunFailedError, match='"a" is in'):
        ingest(
            write_jsonl(tmp_path / "b.jsonl", [{"meta": {"url": "a"}}]),
            to=tmp_path / "out",
            unique="meta.url",
        )


def test_append_reads_no_old_chunk(tmp_path):
    ingest(write_ids(tmp_path / "a.jsonl", range(100)), to=tmp_path / "out", unique=KEEP_FIRST)
    for chunk in tmp_path.glob("out/chunks/*"):
        chunk.unlink()
    report = ingest(write_ids(tmp_path / "b.jsonl", range(90, 120)), to=tmp_path / "out", unique=KEEP_FIRST)
    assert (report.rows_added, report.rows_duplicate) == (20, 10)
    assert "10 dropped as duplicates" in "".join(report.lines())
    assert read_merged_manifest(tmp_path / "out", "sources")["duplicates"].to_pylist() == [0, 10]


def test_keep_first_cannot_be_removed_later(tmp_path):
    ingest(write_ids(tmp_path / "a.jsonl", [1]), to=tmp_path / "out", unique=KEEP_FIRST)
    with pytest.raises(DatasetError, match="unique was"):
        ingest(write_ids(tmp_path / "b.jsonl", [1]), to=tmp_path / "out")


def test_losing_value_requires_max_lost_values(tmp_path):
    def run_ingestion(**options):
        return ingest(tmp_path / "raw", to=tmp_path / "out", unique=KEEP_FIRST, **options)

    first_source, second_source, _ = (
        write_ids(tmp_path / f"raw/{number}.jsonl", ids)
        for number, ids in enumerate([[1, 2], [1, 2, 3], [2, 4]])
    )
    run_ingestion()
    second_source.unlink()
    write_ids(first_source, [5])
    with pytest.raises(RunFailedError, match=r"2 values .*/1.jsonl, .* --max-lost-values 2"):
        run_ingestion()
    assert (run_ingestion(max_lost_values=2).values_lost, read_ids(tmp_path / "out")) == (2, [5, 3, 2, 4])
    write_ids(tmp_path / "raw/3.jsonl", [3, 1])
    run_ingestion()
    assert read_ids(tmp_path / "out") == [5, 3, 2, 4, 1]


def test_reconverted_source_keeps_accepted_rejects(tmp_path):
    first_source = write_ids(tmp_path / "raw/a.jsonl", [1])
    write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 1}, b"{broken"])
    ingest(tmp_path / "raw", to=tmp_path / "out", unique=KEEP_FIRST, max_rejected_rows=1)
    write_ids(first_source, [2])
    ingest(first_source, to=tmp_path / "out", unique=KEEP_FIRST)
    assert read_ids(tmp_path / "out") == [2, 1]


def test_superseded_chunks_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "MIN_SUPERSEDED_BYTES", 1)
    ingest(write_ids(tmp_path / "a.jsonl", [1, 1, 2]), to=tmp_path / "out", unique=KEEP_FIRST)
    assert len(list(tmp_path.glob("out/chunks/*"))) == 1
    assert Version.open(tmp_path / "out").root.cutoff > 0


def test_concurrent_writer_that_commits_first_keeps_values(tmp_path):
    def run_concurrent_writer():
        ingest(write_ids(tmp_path / "theirs.jsonl", [2, 3]), to=tmp_path / "out", unique=KEEP_FIRST)

    source = write_ids(tmp_path / "ours.jsonl", [1, 1, 2])
    ingest(
        source,
        to=tmp_path / "out",
        unique=KEEP_FIRST,
        cluster=InProcessCluster(after_rewrite=run_concurrent_writer),
    )
    assert read_ids(tmp_path / "out") == [2, 3, 1]


def test_any_damage_to_hash_file_is_detected(tmp_path):
    entries = keys.sort_entries(keys.hash_keys(b"%d" % number for number in range(20)))
    store = Store(tmp_path)
    file_id = hash_files.write_hashes(store, entries)
    path = tmp_path / hash_files.get_hash_file_name(file_id)
    data = path.read_bytes()
    assert np.array_equal(hash_files.read_hashes(store, file_id), entries)
    for offset in range(0, len(data), 3):
        for damaged in (data[:offset], data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(CorruptionError):
                hash_files.read_hashes(store, file_id)


def test_command_output_is_independent_of_worker_count(tmp_path):
    texts = [f"text {number}" for number in np.random.default_rng(0).integers(0, 3000, 6000)]
    for number in range(6):
        write_parquet(tmp_path / f"raw/{number}.parquet", pa.table({"text": texts[1000 * number :][:1000]}))
    (tmp_path / "c.yaml").write_text("unique: {column: text, keep: first}")
    for workers in (1, 2):
        run_cli("ingest", "raw", "--to", workers, "--config", "c.yaml", "--workers", workers, cwd=tmp_path)
        assert [row["text"] for row in read_rows(tmp_path / str(workers))] == list(dict.fromkeys(texts))
    assert f"{6000 - len(set(texts)):,} rows, dropped as duplicates" in run_cli("info", tmp_path / "1").stdout
