"""Reading Parquet files: canonical types, projection and partition values."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardmill.discover.shard import parse_hive_partition
from shardmill.format.parquet.canonical_types import canonicalize_batch, canonicalize_schema
from shardmill.format.parquet.file import ParquetFile
from shardmill.storage.seekable import SeekableFile
from tests.support.shards import write_parquet

STRING_DICTIONARY = pa.dictionary(pa.int8(), pa.large_string())
ELEMENT_FIELD = pa.field("element", pa.float32(), nullable=False)


@pytest.mark.parametrize(
    ("array", "data_type"),
    [
        (pa.array(["a", None, "a"], STRING_DICTIONARY), pa.string()),
        (pa.array([b"", b"a", None], pa.binary_view()), pa.binary()),
        (pc.run_end_encode(pa.array([1, 1, 2])), pa.int64()),
        (pa.array(["1", "{}", None], pa.json_(pa.large_string())), pa.json_()),
        (pa.array([1, 0, None], pa.bool8()), pa.bool_()),
        (pa.array([1, 2, None], pa.decimal32(5, 2)), pa.decimal128(5, 2)),
        (pa.array([b"", b"", None], pa.binary(0)), pa.binary()),
        (pa.array([[], [], None], pa.list_(pa.int8(), 0)), pa.list_(pa.int8())),
        (pa.array([[1], None, [2, 3]], pa.large_list(ELEMENT_FIELD)), pa.list_(pa.float32())),
        (pa.array([[1], None, [2, 3]], pa.list_(pa.field("element", pa.int8()))), pa.list_(pa.int8())),
        (pa.array([["a"], None, ["b"]], pa.list_view(pa.string_view())), pa.list_(pa.string())),
        (pa.array([[1], None, [2]], pa.list_(ELEMENT_FIELD, 1)), pa.list_(pa.float32(), 1)),
        (
            pa.array([None, {"a": "x"}, None], pa.struct({"a": STRING_DICTIONARY})),
            pa.struct({"a": pa.string()}),
        ),
        (
            pa.array([[], [("a", "b")], None], pa.map_(pa.large_string(), STRING_DICTIONARY)),
            pa.map_(pa.string(), pa.string()),
        ),
    ],
    ids=lambda value: "" if isinstance(value, pa.Array) else str(value),
)
def test_canonical_batch_has_one_type_for_each_logical_type(array, data_type):
    schema = pa.schema([pa.field("x", array.type, metadata={"id": "1"})], {"pandas": "{}"})
    batch = pa.record_batch([array], schema=schema).slice(1)
    result = canonicalize_batch(batch)
    result.validate(full=True)
    assert result.schema.equals(pa.schema({"x": data_type}), check_metadata=True)
    assert result.schema == canonicalize_schema(schema)
    assert str(result["x"].type) == str(data_type)
    assert result.to_pylist() == batch.to_pylist()


def test_slice_of_large_binary_values_past_2_gib_is_canonicalized():
    data = np.zeros(2**31 + 3, np.uint8)  # Its pages are never written, so they take no memory.
    offsets = np.array([0, 2**31, 2**31 + 3])
    values = pa.Array.from_buffers(pa.large_binary(), 2, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    batch = pa.record_batch({"x": pa.LargeListArray.from_arrays([0, 1, 2], values)})
    assert canonicalize_batch(batch[1:]).to_pylist() == [{"x": [bytes(3)]}]


def test_only_requested_row_groups_and_columns_are_read(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"a": range(10), "b": range(10)}, row_group_size=4)
    source = SeekableFile(path.stat().st_size, None, {0: pa.py_buffer(path.read_bytes())})
    file = ParquetFile(source, {})
    assert file.row_counts == [4, 4, 2]
    assert [batch.to_pydict() for batch in file.read_batches(source, [2], ["b"])] == [{"b": [8, 9]}]


@pytest.mark.parametrize(
    ("url", "base", "expected"),
    [
        ("/d/run=1/split=train/x/lang=007/a=b.pq", "/d/run=1/", {"split": "train", "lang": "007"}),
        (
            "s3://b/day=1%2F2/n=__HIVE_DEFAULT_PARTITION__/e=/a.pq",
            "s3://b",
            {"day": "1/2", "n": None, "e": ""},
        ),
        ("https://h/k=v/a.pq?sig=a/b=c/d", "https://h", {"k": "v"}),
        ("/data2/k=v/a.pq", "/data", {}),
    ],
)
def test_directories_below_the_base_give_string_partition_values(url, base, expected):
    assert json.loads(parse_hive_partition(url, base)) == expected
