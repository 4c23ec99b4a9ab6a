"""Compaction changes the layout of chunks, and nothing that a reader sees."""

import shutil

import pyarrow as pa
import pytest

from shardmill.format import block
from shardmill.format.version import Version
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.table import segments
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.conversion import chunk_writer
from shardmill.tasks.maintenance import compact as compaction
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.in_process import InProcessCluster, compact, delete, ingest
from tests.support.ingestion import BeforeStageHook, read_ids, read_merged_manifest, read_rows, write_ids
from tests.support.shards import write_jsonl, write_parquet

pytestmark = pytest.mark.integration


@pytest.fixture
def dataset(tmp_path):
    for index in range(12):
        write_ids(tmp_path / f"raw/{index:02}.jsonl", range(10 * index, 10 * index + 10))
    ingest(tmp_path / "raw", to=tmp_path / "out")
    return tmp_path / "out"


def test_rows_keep_order_types_and_sources(dataset, tmp_path):
    ingest(
        write_jsonl(tmp_path / "z.jsonl", [{"id": 0.5, "new": {"a": 1}}]), to=dataset, allow={"id": "type"}
    )
    rows = read_rows(dataset)
    trace = StreamingDataLoader(StreamingDataset(dataset), 200).trace(0)
    assert (compact(dataset, dry_run=True).chunks_merged, compact(dataset).chunks_written) == (13, 1)
    assert repr(read_rows(dataset)) == repr(rows)
    assert StreamingDataLoader(StreamingDataset(dataset), 200).trace(0) == trace
    assert read_merged_manifest(dataset, "chunks")["blocks"].to_pylist() == [1]
    assert not compact(dataset).published
    assert not ingest(tmp_path / "raw", to=dataset).published


def test_large_chunks_are_not_merged(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "SMALL_GROUP_BYTES", 1000)
    ingest(write_ids(tmp_path / "raw/05.jsonl", range(200, 300)), to=dataset)
    large_chunk_id = read_merged_manifest(dataset, "chunks")["id"][5]
    compact(dataset)
    assert read_merged_manifest(dataset, "chunks")["rows"].to_pylist() == [50, 100, 60]
    assert read_merged_manifest(dataset, "chunks")["id"][1] == large_chunk_id


@pytest.mark.parametrize("is_nested", [False, True])
def test_chunks_are_planned_by_size_with_added_nulls(tmp_path, is_nested):
    def write_columns(name, columns):
        table = pa.table(columns)
        write_parquet(tmp_path / name, {"row": table.to_struct_array()} if is_nested else table)

    vectors = pa.array([[1.0] * 1024] * 2, pa.list_(pa.float32(), 1024))
    write_columns("raw/0.parquet", {"id": range(20_000)})  # With null vectors, this exceeds a chunk.
    write_columns("raw/1.parquet", {"id": [-1, -2], "vector": vectors})
    dataset = tmp_path / "out"
    ingest(tmp_path / "raw", to=dataset)
    cluster = InProcessCluster()
    assert compact(dataset, dry_run=True).chunks_merged == 0
    assert not compact(dataset, cluster).published
    assert not cluster.get_items("rewrite_chunks")

    write_columns("raw/2.parquet", {"id": [-3]})
    ingest(tmp_path / "raw", to=dataset)
    assert compact(dataset, dry_run=True).lines() == [f"Would merge 2 chunks of {dataset} into about 1."]
    assert compact(dataset).lines() == [f"Merged 2 chunks of {dataset} into 1, as version 3."]
    assert read_merged_manifest(dataset, "chunks")["rows"].to_pylist() == [20_000, 3]


@pytest.mark.parametrize(("chunk_nbytes", "expected_counts"), [(640, (12, 3)), (160, (0, 0))])
def test_report_is_true_if_output_exceeds_plan(dataset, monkeypatch, chunk_nbytes, expected_counts):
    monkeypatch.setattr(block, "BLOCK_BYTES", 160)
    monkeypatch.setattr(chunk_writer, "CHUNK_BYTES", chunk_nbytes)
    report = compact(dataset)
    assert (report.chunks_merged, report.chunks_written) == expected_counts
    assert report.published == (expected_counts != (0, 0))
    assert len(read_merged_manifest(dataset, "chunks")) == 12 - report.chunks_merged + report.chunks_written
    assert read_ids(dataset) == list(range(120))


def test_shard_in_shared_chunk_is_renamed_and_replaced_without_other_sources(dataset, tmp_path, monkeypatch):
    compact(dataset)
    monkeypatch.setattr(segments, "MAX_SEGMENT_SIZE", 3)
    (tmp_path / "raw/00.jsonl").rename(tmp_path / "raw/first.jsonl")
    ingest(tmp_path / "raw", to=dataset)
    shutil.rmtree(tmp_path / "raw")
    ingest(write_ids(tmp_path / "raw/04.jsonl", [-1]), to=dataset)
    assert read_ids(dataset) == [*range(40), -1, *range(50, 120)]
    assert Version.open(dataset).get_row_origin(3) == (str(tmp_path / "raw/first.jsonl"), 3)
    assert not verify_dataset(str(dataset), InProcessCluster()).damage


def test_repair_with_transform_reproduces_rewritten_chunk(dataset, tmp_path):
    def halve_id(row):
        return {"id": row["id"] // 2}

    ingest(tmp_path / "raw", to=dataset, rebuild=True, transform=halve_id)
    delete(dataset, "id", 7)
    compact(dataset)
    rows = read_rows(dataset)
    shutil.rmtree(dataset / "chunks")
    assert verify_dataset(
        str(dataset), InProcessCluster(), repair=True, transform=Transform.model_validate(halve_id)
    ).ok
    assert read_rows(dataset) == rows


@pytest.mark.parametrize("concurrent_operation", ["replace", "delete", "compact"])
def test_concurrent_change_is_preserved(dataset, tmp_path, concurrent_operation):
    changes = {
        "replace": lambda: ingest(write_ids(tmp_path / "raw/11.jsonl", range(110, 119)), to=dataset),
        "delete": lambda: delete(dataset, "id", 119),
        "compact": lambda: (delete(dataset, "id", 119), compact(dataset)),
    }
    compact(dataset, InProcessCluster(after_rewrite=changes[concurrent_operation]))
    assert (read_ids(dataset), len(read_merged_manifest(dataset, "chunks"))) == (list(range(119)), 1)


@pytest.mark.parametrize("concurrent_operation", [compact, lambda dataset: delete(dataset, "id", 500)])
def test_ingestion_rebases_on_concurrent_maintenance(dataset, tmp_path, concurrent_operation):
    source = write_ids(tmp_path / "raw/11.jsonl", [110, 500])
    ingest(source, to=dataset, observer=BeforeStageHook("commit", lambda: concurrent_operation(dataset)))
    assert read_ids(dataset) == [*range(111), *[500] * (concurrent_operation is compact)]
