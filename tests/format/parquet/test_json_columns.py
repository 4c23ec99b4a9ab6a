"""Null fields and Arrow's JSON type in Parquet and Arrow files, as chats have them."""

import json

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather as feather
import pytest

from shardmill.errors import BadShardError
from shardmill.format.parquet import file as parquet_file
from shardmill.loaders import StreamingDataset
from tests.support.in_process import ingest
from tests.support.ingestion import read_rows
from tests.support.shards import write_parquet
from tests.tasks.readers.helpers import read_shards


def test_all_null_field_in_a_list_of_structs_is_ingested_and_filtered(tmp_path):
    messages = [{"role": role, "tool_calls": None} for role in ("user", "assistant")]
    rows = [{"messages": messages[:count]} for count in (2, 1, 2)]
    message_type = pa.struct({"role": pa.large_string(), "tool_calls": pa.null()})
    table = pa.Table.from_pylist(rows, pa.schema({"messages": pa.large_list(message_type)}))
    write_parquet(tmp_path / "raw/a.parquet", table)
    feather.write_feather(table, tmp_path / "raw/b.arrow")
    ingest(tmp_path / "raw", to=tmp_path / "dataset")
    assert read_rows(tmp_path / "dataset") == rows * 2
    row_filter = pc.list_value_length(pc.field("messages")) == 2
    assert list(StreamingDataset(str(tmp_path / "raw/a.parquet"), filter=row_filter)) == rows[::2]
    assert list(StreamingDataset(str(tmp_path / "dataset"), filter=row_filter)) == rows[::2] * 2


def test_json_feature_of_hugging_face_datasets_is_parsed(tmp_path):
    tool_calls = [{"name": "forecast", "arguments": {"city": "Oslo", "days": [1, 2]}}]
    rows = [
        {"extra": {"a": 1}, "messages": [{"role": "assistant", "tool_calls": tool_calls}]},
        {"extra": None, "messages": [{"role": "user", "tool_calls": None}]},
    ]
    tool_call = {"name": datasets.Value("string"), "arguments": datasets.Json()}
    message = {"role": datasets.Value("string"), "tool_calls": datasets.List(tool_call)}
    features = datasets.Features({"extra": datasets.Json(), "messages": datasets.List(message)})
    chats = datasets.Dataset.from_list(rows, features)
    chats.to_parquet(tmp_path / "a.parquet")
    chats.save_to_disk(tmp_path / "saved")
    for path in (tmp_path / "a.parquet", *tmp_path.glob("saved/*.arrow")):
        result = read_shards(path)
        assert result.types == {"extra": "json", "messages": "json"}
        assert result.rows == rows
    assert list(StreamingDataset(str(tmp_path / "a.parquet"))) == rows


def test_json_beside_bytes_in_a_list_is_parsed_and_can_be_appended(tmp_path):
    def write_parts(name, images, captions):
        arguments = pa.array(['{"a": 1}'], pa.json_())
        parts = pa.StructArray.from_arrays([images, captions, arguments], ["image", "caption", "arguments"])
        write_parquet(tmp_path / "raw" / name, {"parts": pa.ListArray.from_arrays([0, 1, 1], parts)})
        ingest(tmp_path / "raw", to=tmp_path / "dataset")

    write_parts("a.parquet", [b"\xff"], pa.nulls(1))
    write_parts("b.parquet", [b"\xfe"], ["text"])
    assert [row["parts"] for row in StreamingDataset(str(tmp_path / "dataset"))] == [
        [{"image": b"\xff", "caption": None, "arguments": {"a": 1}}],
        [],
        [{"image": b"\xfe", "caption": "text", "arguments": {"a": 1}}],
        [],
    ]


@pytest.mark.parametrize("text", ["", "{", "1, 2", "1e999", '"\\ud800"', "[" * 300 + "]" * 300], ids=len)
def test_invalid_json_rejects_the_shard_and_names_the_column(tmp_path, text):
    path = write_parquet(tmp_path / "a.parquet", {"arguments": pa.array(["1", text], pa.json_())})
    with pytest.raises(BadShardError, match='"arguments" has the type json, but a value is invalid'):
        read_shards(path)


def test_json_is_parsed_in_a_row_group_that_is_read_as_dictionaries(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "BATCH_BYTES", 1000)
    row = {"text": "x" * 1000, "arguments": {"a": 1}}
    arguments = pa.array([json.dumps(row["arguments"])] * 100, pa.json_())
    path = write_parquet(tmp_path / "a.parquet", {"text": [row["text"]] * 100, "arguments": arguments})
    assert list(StreamingDataset(str(path))) == [row] * 100


def test_union_type_rejects_the_shard_and_names_the_column(tmp_path):
    values = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    feather.write_feather(pa.table({"mixed": values}), tmp_path / "a.arrow")
    with pytest.raises(BadShardError, match='"mixed" has a union type'):
        read_shards(tmp_path / "a.arrow")
