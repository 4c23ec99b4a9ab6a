"""`shardmill.to_arrow`, and the modules that `import shardmill` loads."""

import importlib.metadata
import subprocess
import sys

import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from packaging.version import Version

import shardmill
from shardmill.format.values import build_json_array
from tests.support.datasets import publish_tables

ROW_COUNT = 30
ALL_IDS = list(range(ROW_COUNT))


def test_chunks_with_different_schemas_are_conformed_to_the_dataset_schema(dataset_url):
    publish_tables(dataset_url, {"id": pa.array([1], pa.int8()), "any": [1]})
    publish_tables(dataset_url, {"id": [2], "any": ["1"], "late": [0.5]})
    expected = {"id": [1, 2], "any": ["1", '"1"'], "late": [None, 0.5]}
    assert shardmill.to_arrow(dataset_url).read_all().to_pydict() == expected
    assert (
        pl.scan_arrow_c_stream(shardmill.to_arrow(dataset_url)).collect().to_dict(as_series=False) == expected
    )
    assert shardmill.to_arrow(dataset_url, 1, ["any", "id"]).read_all().to_pylist() == [{"any": 1, "id": 1}]


def test_chunk_is_read_and_verified_lazily(tmp_path):
    publish_tables(tmp_path, {"id": [1]})
    first_chunks = set(tmp_path.glob("chunks/*"))
    publish_tables(tmp_path, {"id": [2]})
    (second_chunk,) = set(tmp_path.glob("chunks/*")) - first_chunks
    second_chunk.write_bytes(bytes(second_chunk.stat().st_size))
    reader = shardmill.to_arrow(tmp_path)
    assert reader.read_next_batch().to_pydict() == {"id": [1]}
    with pytest.raises(shardmill.ShardmillError, match="checksum"):
        reader.read_next_batch()


def test_unknown_column_raises_before_reading(tmp_path):
    with pytest.raises(shardmill.ShardmillError, match='Did you mean "text"'):
        shardmill.to_arrow(publish_tables(tmp_path, {"text": ["a"]}), columns=["txet"])


def test_package_import_is_lazy_and_version_matches_metadata():
    program = "import shardmill, sys; assert not {'numpy', 'pyarrow', 'fsspec'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert Version(shardmill.__version__).release == Version(importlib.metadata.version("shardmill")).release


@pytest.fixture
def reader(tmp_path):
    """Three chunks, so that a consumer can stop between two batches."""
    tables = [{"id": ALL_IDS[start : start + 10], "text": ["a"] * 10} for start in range(0, ROW_COUNT, 10)]
    return shardmill.to_arrow(publish_tables(tmp_path / "dataset", *tables))


def test_lazy_frame_returns_all_rows_for_every_query(reader):
    frame = reader.to_polars()
    assert frame.head(12).collect()["id"].to_list() == ALL_IDS[:12]
    for engine in ("in-memory", "streaming"):
        assert frame.collect(engine=engine)["id"].to_list() == ALL_IDS
        assert sorted(frame.join(frame, on="id").collect(engine=engine)["id"]) == ALL_IDS
    assert frame.select(pl.len()).collect().item() == ROW_COUNT
    assert frame.head(0).collect().height == 0


def test_lazy_frame_applies_projection_predicate_and_limit_in_query_order(reader):
    frame = reader.to_polars()
    predicate = pl.col("id") >= 8
    assert frame.filter(predicate).select("text").collect().shape == (ROW_COUNT - 8, 1)
    assert frame.filter(predicate).head(3).collect()["id"].to_list() == [8, 9, 10]
    assert frame.head(9).filter(predicate).collect()["id"].to_list() == [8]
    assert frame.select("text", "id").collect().row(1) == ("a", 1)


def test_each_c_stream_export_is_an_independent_scan_of_the_same_version(reader, tmp_path):
    first, second = (pa.RecordBatchReader.from_stream(reader) for _ in range(2))
    publish_tables(tmp_path / "dataset", {"id": [ROW_COUNT]})
    for first_batch, second_batch in zip(first, second, strict=True):
        assert first_batch == second_batch
    assert reader.read_all()["id"].to_pylist() == ALL_IDS
    assert reader.read_all().num_rows == 0
    assert pa.table(reader)["id"].to_pylist() == pl.DataFrame(reader)["id"].to_list() == ALL_IDS


def test_c_stream_export_casts_to_the_requested_schema(reader):
    schema = pa.schema({"id": pa.int16(), "text": pa.large_string()})
    assert pa.RecordBatchReader.from_stream(reader, schema).read_all().schema == schema


def test_reader_works_with_native_pyarrow_consumers(reader):
    assert isinstance(reader, pa.RecordBatchReader)
    with reader:
        table = ds.Scanner.from_batches(reader, filter=ds.field("id") < 12).to_table()
    assert table["id"].to_pylist() == ALL_IDS[:12]


def test_every_access_path_preserves_nested_and_extension_types(tmp_path):
    tensor_storage = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    columns = {
        "json": build_json_array([{"a": 1}, [2]]),
        "tensor": pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int8(), [2, 1]), tensor_storage),
        "events": [[{"name": "x"}], []],
        "empty": pa.nulls(2),
    }
    reader = shardmill.to_arrow(publish_tables(tmp_path, columns))
    table = reader.read_all()
    assert table.to_pydict() == pa.table(columns).to_pydict()
    assert pa.table(reader).equals(table, check_metadata=True)
    assert reader.to_polars().collect().to_dicts() == pl.DataFrame(table).to_dicts()
