"""Randomly nested Parquet and Arrow files yield the same rows as pyarrow."""

import random

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.format.parquet import file as parquet_file
from shardmill.format.parquet.canonical_types import canonicalize_batch
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from shardmill.tasks.readers import arrow
from tests.support.effort import get_repeat_count
from tests.support.in_process import compact, delete, ingest
from tests.support.ingestion import read_rows
from tests.support.nested_tables import ArrayGenerator, format_rows, get_expected_rows

pytestmark = pytest.mark.integration

SEEDS = range(get_repeat_count(15, 300))
ROW_COUNT = 12
COLUMN_NAMES = ["x", "y", "z"]


def write_and_read(path, table, rng):
    """Write `table` in the format that `path` names, and return the rows that pyarrow reads back."""
    row_limit = rng.choice([5, ROW_COUNT])
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=row_limit)
        file = pq.ParquetFile(path)
        tables = [file.read_row_group(index) for index in range(file.num_row_groups)]
    else:
        is_file = rng.random() < 0.5
        with (pa.ipc.new_file if is_file else pa.ipc.new_stream)(path, table.schema) as writer:
            writer.write_table(table, row_limit)
        tables = [(pa.ipc.open_file if is_file else pa.ipc.open_stream)(path).read_all()]
    for written_table in tables:
        written_table.validate(full=True)
    return [row for written_table in tables for row in get_expected_rows(written_table)]


def write_shard(path, seed, ids):
    """Return the shard's expected rows. Layouts that pyarrow cannot write and read are drawn again."""
    rng = random.Random(f"{seed} {path.name}")
    generator = ArrayGenerator(rng, is_parquet=path.suffix == ".parquet")
    path.parent.mkdir(exist_ok=True)
    for _ in range(100):
        columns = {name: generator.make_array(f"{seed} {name}", len(ids), depth=4) for name in COLUMN_NAMES}
        try:
            return write_and_read(path, pa.table({"id": ids, **columns}), rng)
        except pa.ArrowException, OSError:
            continue
    pytest.skip("pyarrow cannot write and read these types")


def assert_loaded_rows(url, expected_rows):
    assert format_rows(StreamingDataset(str(url), shuffle=True)) == format_rows(expected_rows)
    batches = StreamingDataLoader(StreamingDataset(str(url)), 5)
    assert [row_id for batch in batches for row_id in batch["id"].tolist()] == [
        row["id"] for row in expected_rows
    ]
    row_filter = pc.field("x").is_valid() | pc.field("y").is_null() & pc.field("z").is_valid()
    matching_rows = [
        row for row in expected_rows if row["x"] is not None or (row["y"] is None and row["z"] is not None)
    ]
    if matching_rows:
        assert format_rows(StreamingDataset(str(url), filter=row_filter)) == format_rows(matching_rows)


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet_in_place_matches_pyarrow(tmp_path, seed):
    expected_rows = write_shard(tmp_path / "raw/a.parquet", seed, range(ROW_COUNT))
    assert_loaded_rows(tmp_path / "raw", expected_rows)
    expected_rows += write_shard(tmp_path / "raw/b.parquet", seed, range(ROW_COUNT, 2 * ROW_COUNT))
    assert_loaded_rows(tmp_path / "raw", expected_rows)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("seed", SEEDS)
def test_ingested_rows_match_pyarrow_after_every_rewrite(tmp_path, monkeypatch, seed, suffix):
    if seed % 2:
        monkeypatch.setattr(arrow, "BATCH_BYTES", 500)
        monkeypatch.setattr(parquet_file, "BATCH_BYTES", 500)
    source, dataset = tmp_path / "raw", tmp_path / "dataset"
    allow = dict.fromkeys(COLUMN_NAMES, ("nulls", "ragged"))
    rows_by_id = {}
    for shard_index in range(3):
        first_id = shard_index * (ROW_COUNT - 2)  # Two ids of each shard are duplicates.
        for row in write_shard(
            source / f"{shard_index}.{suffix}", seed, range(first_id, first_id + ROW_COUNT)
        ):
            rows_by_id.setdefault(row["id"], row)
        if shard_index:
            ingest(source, to=dataset, unique={"column": "id", "keep": "first"}, allow=allow)
            assert format_rows(read_rows(dataset)) == format_rows(rows_by_id.values())
    delete(dataset, "id", 1, 15)
    del rows_by_id[1], rows_by_id[15]
    compact(dataset)
    expected_rows = list(rows_by_id.values())
    assert_loaded_rows(dataset, expected_rows)
    table = shardmill.to_arrow(dataset).read_all()
    table.validate(full=True)
    assert format_rows(get_expected_rows(table)) == format_rows(expected_rows)
    ingest(dataset, to=tmp_path / "copy")
    assert format_rows(read_rows(tmp_path / "copy")) == format_rows(expected_rows)


def test_fixed_size_lists_of_runs_with_nested_dictionaries_are_decoded():
    labels = pa.DictionaryArray.from_arrays(pa.array([0, 0, 0], pa.int8()), pa.nulls(1))
    values = pa.StructArray.from_arrays([labels, pa.array([1, 2, 3])], ["label", "count"])
    runs = pa.RunEndEncodedArray.from_arrays([3, 5, 8], values)
    lists = pa.FixedSizeListArray.from_arrays(runs, 2, mask=pa.array([False, False, True, False]))
    batch = pa.record_batch({"x": lists})[1:]
    assert canonicalize_batch(batch).to_pylist() == batch.to_pylist()
