"""One run, from sources to a version."""

import gzip
import json
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
import zstandard

from shardmill.errors import NotFoundError, ShardmillError, UsageError
from shardmill.format.root_lookup import find_newest_root
from shardmill.format.version import Version
from shardmill.storage.store import Store
from shardmill.table.rejects import count_rejects, read_rejects
from shardmill.tasks.conversion import converter
from shardmill.tasks.conversion.chunk_writer import ChunkWriter
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.repair import RepairOptions, repair_sources
from shardmill.tasks.progress import Observer
from shardmill.tasks.readers.compression import decompress
from shardmill.tasks.report import RunFailedError
from tests.support.ingestion import (
    read_ids,
    read_merged_manifest,
    read_rows,
    run_ingestion,
    run_thread_cluster,
    write_ids,
)
from tests.support.shards import write_jsonl, write_parquet, write_tar

pytestmark = pytest.mark.integration


def list_rejects(dataset):
    store = Store(dataset)
    return list(read_rejects(store, find_newest_root(store)))


def test_shards_of_three_formats_are_ordered_by_name(ingest, tmp_path, dataset_url):
    write_parquet(tmp_path / "raw/c.parquet", {"id": [3]})
    write_tar(tmp_path / "raw/b.tar", {"k.cls": "7"})
    write_ids(tmp_path / "raw/a.jsonl.zst", [1, 2])
    write_ids(tmp_path / "raw/empty.jsonl", [])
    report = ingest(tmp_path / "raw", to=dataset_url)
    assert [(row["id"], row["cls"]) for row in read_rows(dataset_url)] == [
        (1, None),
        (2, None),
        (None, 7),
        (3, None),
    ]
    assert (report.version, report.rows_added, report.shards_converted) == (1, 4, 4)
    assert report.missing_fields == {"id": 1, "__key__": 3, "cls": 3}
    assert json.loads(json.dumps(report.as_dict()))["new_columns"]["cls"] == "int64"
    assert Store(dataset_url).list("receipts") == {}


def test_empty_shards_create_dataset_that_accepts_any_schema(ingest, tmp_path):
    ingest(write_ids(tmp_path / "a.jsonl", []), to=tmp_path / "out")
    assert read_rows(tmp_path / "out") == []
    ingest(write_ids(tmp_path / "b.jsonl", [1]), to=tmp_path / "out")
    assert Version.open(tmp_path / "out").columns.element_specs == {"id": []}


def test_dataset_can_be_inside_or_equal_to_source_directory(ingest, tmp_path):
    write_ids(tmp_path / "a.jsonl", [1])
    for dataset in (tmp_path / "out", tmp_path):
        assert [ingest(tmp_path, to=dataset).published for _ in range(2)] == [True, False]
        assert read_ids(dataset) == [1]


def test_schema_is_independent_of_worker_count_and_completion_order(tmp_path, monkeypatch):
    values = [None, 1, 2.5, [], [1], "x", {"a": 1}, {"b": 2}]
    rng = random.Random(0)
    for index in range(12):
        names = rng.sample("abcdefgh", 3)
        write_jsonl(tmp_path / f"raw/{index:02}.jsonl", [{name: rng.choice(values) for name in names}])
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(converter, "group_jobs", lambda jobs, _: [(job,) for job in rng.sample(jobs, 12)])
        with run_thread_cluster(threads) as address:
            report = run_ingestion(tmp_path / "raw", to=tmp_path / f"{threads}", scheduler=address)
        results.append((Version.open(report.dataset).root.columns, read_rows(report.dataset)))
    assert results[0] == results[1]
    assert report.json_columns


def test_large_parquet_file_is_split_by_row_group(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "SPAN_BYTES", 10_000)
    path = write_parquet(tmp_path / "a.parquet", {"id": range(10_000)}, row_group_size=700)
    limits = {"columns": {"id": {"max": 9_997}}, "max_rejected_rows": 2}
    report = ingest(path, to=tmp_path / "out", **limits)
    assert read_ids(tmp_path / "out") == list(range(9_998))
    assert Version.open(tmp_path / "out").index.chunks.num_rows > 3
    assert report.shards_converted == 1
    assert [reject["position"] for reject in list_rejects(tmp_path / "out")] == [9_999, 10_000]
    path.touch()
    assert not ingest(path, to=tmp_path / "out", **limits).shards_converted


def test_one_corrupt_span_rejects_entire_file(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "SPAN_BYTES", 10_000)
    path = write_parquet(
        tmp_path / "a.parquet", {"id": range(9000)}, row_group_size=700, write_page_checksum=True
    )
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0xFF
    path.write_bytes(data)
    report = ingest(path, write_ids(tmp_path / "b.jsonl", [-1]), to=tmp_path / "out", max_rejected_shards=1)
    assert (read_ids(tmp_path / "out"), list(report.rejected_shards)) == ([-1], [str(path)])


def test_missing_source_creates_no_dataset(ingest, tmp_path):
    with pytest.raises(NotFoundError, match=r"gone\.jsonl"):
        ingest(tmp_path / "gone.jsonl", to=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_rejected_row_fails_run_and_higher_limit_reuses_checkpoints(ingest, tmp_path, dataset_url):
    write_ids(tmp_path / "raw/a.jsonl", [1])
    invalid_source = write_jsonl(tmp_path / "raw/b.jsonl", [{"id": 2}, b'{"id": \xff', {"id": 3}])
    with pytest.raises(RunFailedError, match=r"(?s)b\.jsonl, line 2: .*--max-rejected-rows 1") as raised:
        ingest(tmp_path / "raw", to=dataset_url)
    assert (raised.value.report.rows_rejected, find_newest_root(Store(dataset_url))) == (1, None)
    [reject] = list_rejects(dataset_url)
    assert (reject["source"], reject["position"], reject["published"]) == (str(invalid_source), 2, False)
    assert reject["raw"].rstrip() == b'{"id": \xff'

    with pytest.raises(RunFailedError):
        ingest(tmp_path / "raw", to=dataset_url, max_rejected_rows="24%")
    report = ingest(tmp_path / "raw", to=dataset_url, max_rejected_rows="25%")
    assert (report.shards_converted, report.shards_resumed, report.rows_rejected) == (0, 2, 1)
    assert read_ids(dataset_url) == [1, 2, 3]
    assert list_rejects(dataset_url) == [reject | {"published": True}]

    write_ids(tmp_path / "raw/c.jsonl", [4])
    assert ingest(tmp_path / "raw", to=dataset_url).rows_rejected == 0, "limits count for each run"
    write_ids(invalid_source, [2, 9, 3])
    ingest(tmp_path / "raw", to=dataset_url)
    assert (read_ids(dataset_url), list_rejects(dataset_url)) == ([1, 2, 9, 3, 4], [])


def test_rejected_shard_adds_no_rows_and_is_retried_unless_excluded(ingest, tmp_path):
    source_directory = tmp_path / "raw"
    dataset = tmp_path / "out"
    write_ids(source_directory / "a.jsonl", [1])
    truncated_source = write_ids(source_directory / "b.jsonl.gz", range(100_000))
    truncated_source.write_bytes(truncated_source.read_bytes()[:-9])
    with pytest.raises(RunFailedError, match=r"(?s)b\.jsonl\.gz: it is truncated.*--max-rejected-shards 1"):
        ingest(source_directory, to=dataset)
    assert ingest(source_directory, to=dataset, max_rejected_shards=1).shards_converted == 0
    assert read_ids(dataset) == [1]
    ingest(write_ids(tmp_path / "elsewhere.jsonl", [2]), to=dataset)
    assert [(reject["source"], reject["position"]) for reject in list_rejects(dataset)] == [
        (str(truncated_source), None)
    ]
    with pytest.raises(RunFailedError):
        ingest(source_directory, to=dataset)
    assert not ingest(source_directory, to=dataset, exclude=["b.*"]).published
    assert list_rejects(dataset) == []


def test_many_rejects_are_split_across_files(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.table.rejects._FILE_BYTES", 10_000)
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": 1}, *[b"[]"] * 100, b"{"])
    report = ingest(path, to=tmp_path / "out", max_rejected_rows=101)
    store = Store(tmp_path / "out")
    assert len(store.list("rejects")) > 2
    assert list(count_rejects(store, find_newest_root(store)).values()) == [100, 1]
    assert report.rejects_by_reason == count_rejects(store, find_newest_root(store))


def test_row_count_mismatch_fails_run(ingest, tmp_path, monkeypatch):
    write = ChunkWriter.write
    monkeypatch.setattr(ChunkWriter, "write", lambda self, batch: write(self, batch.slice(1)))
    with pytest.raises(RunFailedError, match=r"3 rows were read .* 2 written"):
        ingest(write_ids(tmp_path / "a.jsonl", [1, 2, 3]), to=tmp_path / "out")
    assert find_newest_root(Store(tmp_path / "out")) is None


def test_shards_without_type_union_are_named(ingest, tmp_path):
    write_parquet(tmp_path / "raw/a.parquet", {"x": [b"bytes"]})
    write_parquet(tmp_path / "raw/b.parquet", {"x": [1]})
    with pytest.raises(RunFailedError, match=r'b\.parquet.*"x" is binary in some rows and int64'):
        ingest(tmp_path / "raw", to=tmp_path / "out")


def test_misspelt_column_raises_usage_error(ingest, tmp_path):
    with pytest.raises(UsageError, match='Did you mean "id"'):
        ingest(write_ids(tmp_path / "a.jsonl", [1]), to=tmp_path / "out", columns={"idd": {"required": True}})


def test_progress_reaches_totals(ingest, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.tasks.conversion.jobs._REPORT_SECONDS", 0)
    paths = [write_ids(tmp_path / f"{index}.jsonl", range(50)) for index in range(3)]
    observer = Observer()
    updates = []
    observer.report_progress = updates.append
    ingest(*paths, to=tmp_path / "out", observer=observer, workers=2)
    assert (
        updates[0].fraction,
        updates[-1].fraction,
        updates[-1].row_count,
        updates[-1].completed_shards,
    ) == (0, 1, 150, 3)
    assert updates[-1].completed_bytes == sum(path.stat().st_size for path in paths)


def test_repair_keeps_row_order_and_uses_stored_settings(ingest, scheduler, tmp_path):
    paths = [write_ids(tmp_path / f"raw/k={index}/a.jsonl", [2 * index, 2 * index + 1]) for index in range(3)]
    dataset = tmp_path / "out"
    ingest(tmp_path / "raw", to=dataset, columns={"id": {"min": 1}}, max_rejected_rows=1)
    old_rows = read_rows(dataset)
    (dataset / f"chunks/{Version.open(dataset).index.chunks['id'][0]}.arrow").unlink()
    with AutoExecutor(scheduler=scheduler) as executor:
        report = repair_sources(Store(dataset), [str(paths[0])], RepairOptions(), executor, Observer())
        assert report.shards_converted == 1
        assert (read_rows(dataset), Version.open(dataset).root.operation) == (old_rows, "repair")
        write_ids(paths[1], [7, 8])
        paths[2].unlink()
        for path, cause in ((paths[1], "has changed"), (paths[2], "cannot be found")):
            with pytest.raises(ShardmillError, match=cause):
                repair_sources(Store(dataset), [str(path)], RepairOptions(), executor, Observer())


SHARD_WRITERS = {
    "jsonl.zst": lambda path, ids: write_ids(path, ids),
    "jsonl.gz": lambda path, ids: write_ids(path, ids),
    "tar": lambda path, ids: write_tar(path, {f"{index}.cls": str(index) for index in ids[:20]}),
    "tgz": lambda path, ids: write_tar(path, {f"{index}.cls": str(index) for index in ids[:20]}),
    "parquet": lambda path, ids: write_parquet(path, {"id": ids}, row_group_size=100),
}


@pytest.mark.parametrize("suffix", SHARD_WRITERS)
def test_truncated_shard_never_publishes_partial_rows(ingest, tmp_path, suffix):
    complete_shard = SHARD_WRITERS[suffix](
        tmp_path / f"whole.{suffix}", random.Random(0).sample(range(10**6), 500)
    )
    data = complete_shard.read_bytes()
    row_count = ingest(complete_shard, to=tmp_path / "whole").rows
    (tmp_path / "cut").mkdir()
    offsets = {*range(0, len(data), 512)}
    offsets |= {*random.Random(1).sample(sorted({*range(len(data))} - offsets), 200 - len(offsets))}
    for offset in offsets:
        (tmp_path / f"cut/{offset}.{suffix}").write_bytes(data[:offset])
    report = ingest(tmp_path / "cut", to=tmp_path / "out", max_rejected_shards=200, max_rejected_rows="100%")
    # A tar that lacks only some of its final padding is complete.
    row_counts = (
        read_merged_manifest(tmp_path / "out", "sources")["rows"].to_pylist() if report.published else []
    )
    assert row_counts == [row_count] * (200 - report.shards_rejected)
    assert report.shards_rejected == 200 or suffix == "tar"


def has_equal_repr(actual, expected):
    return repr(actual) == repr(expected)  # Unlike ==, it holds for NaN and tells 1 from 1.0.


def test_public_parquet_files_match_pyarrow(ingest, samples, tmp_path):
    paths = sorted(samples.glob("parquet-testing/*.parquet"))
    assert paths
    for path in paths:
        ingest(path, to=tmp_path / path.name)
        blocks = list(Version.open(tmp_path / path.name).scan())
        expected = pq.ParquetFile(
            path, coerce_int96_timestamp_unit="us" if "int96" in path.name else None
        ).read()
        assert sum(map(len, blocks)) == len(expected), path.name
        for name in expected.schema.names if blocks else []:
            actual = pa.Table.from_batches(blocks)[name].cast(expected[name].type)
            assert actual.equals(expected[name]) or has_equal_repr(
                actual.to_pylist(), expected[name].to_pylist()
            ), (path, name)


def test_public_json_lines_match_json_module(ingest, samples, tmp_path):
    paths = sorted(samples.glob("dolma/*.json*"))
    assert paths
    for path in paths:
        with (zstandard if path.suffix == ".zst" else gzip).open(path, "rt", encoding="utf-8") as file:
            expected = [json.loads(line) for line in file]
        ingest(path, to=tmp_path / path.name)
        assert read_rows(tmp_path / path.name) == expected


def test_public_tar_matches_webdataset(ingest, samples, tmp_path):
    path = samples / "webdataset/compressed.tar"
    with path.open("rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": str(path), "stream": file}])
        expected = list(
            map(webdataset.autodecode.Decoder([]), webdataset.tariterators.group_by_keys(members))
        )
    ingest(path, to=tmp_path / "out")
    names = [name for name in expected[0] if name == "__key__" or not name.startswith("__")]
    assert [list(row.values()) for row in read_rows(tmp_path / "out")] == [
        [sample[name] for name in names] for sample in expected
    ]


def test_large_shard_is_decompressed_on_separate_thread(ingest, tmp_path, monkeypatch):
    def record_thread(*arguments):
        threads.append(threading.current_thread().name)
        yield from decompress(*arguments)

    threads = []
    monkeypatch.setattr("shardmill.tasks.readers.shard_bytes.THREADED_DECOMPRESSION_BYTES", 1)
    monkeypatch.setattr("shardmill.tasks.readers.shard_bytes.decompress", record_thread)
    complete_shard = write_ids(tmp_path / "raw/a.jsonl.zst", range(200_000))
    (tmp_path / "raw/cut.jsonl.zst").write_bytes(complete_shard.read_bytes()[:-100])
    report = ingest(tmp_path / "raw", to=tmp_path / "out", max_rejected_shards=1)
    assert read_ids(tmp_path / "out") == list(range(200_000))
    assert "truncated" in report.rejected_shards[str(tmp_path / "raw/cut.jsonl.zst")]
    assert threads == ["shardmill-read-ahead_0"] * 2


def test_misspelt_column_warns_before_remaining_shards_are_converted(ingest, tmp_path, caplog):
    for name in "abcd":
        write_ids(tmp_path / f"raw/{name}.jsonl", [1])
    with pytest.raises(UsageError, match='keep names the column "idd"'):
        ingest(tmp_path / "raw", to=tmp_path / "out", keep=["idd"])
    assert caplog.text.count('So far, keep names the column "idd", which no row has. Did you mean "id"?') == 1
