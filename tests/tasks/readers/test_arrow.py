"""Arrow IPC shards."""

import datasets
import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.tasks.readers import arrow
from tests.support.ingestion import read_rows
from tests.support.media import make_solid_jpeg
from tests.support.shards import write_bytes

TABLE = pa.table({"id": range(50), "kind": pa.array(["a", "b"] * 25, pa.large_string()).dictionary_encode()})


def encode_stream(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, 20)
    return sink.getvalue().to_pybytes()


def test_arrow_files_and_streams_give_their_rows(tmp_path, ingest, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_BYTES", 100)
    write_bytes(tmp_path / "raw/a.arrow", encode_stream(TABLE) * 2)
    write_bytes(tmp_path / "raw/b.arrow.zst", encode_stream(TABLE))
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(tmp_path / "raw/c.feather", TABLE.schema, options=options) as file:
        file.write_table(TABLE)
    ingest(tmp_path / "raw", to=tmp_path / "data")
    assert read_rows(tmp_path / "data") == TABLE.to_pylist() * 4
    assert ingest(tmp_path / "raw", to=tmp_path / "data").shards_skipped == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_stream(TABLE)[:-8], "truncated"),
        (b"<html>", "HTML"),
        (encode_stream(TABLE)[:300] + encode_stream(TABLE)[-8:], "damaged"),
    ],
)
def test_invalid_arrow_file_is_rejected(tmp_path, ingest, content, cause):
    with pytest.raises(ShardmillError, match=rf"a\.arrow: .*{cause}"):
        ingest(write_bytes(tmp_path / "a.arrow", content), to=tmp_path / "data")


def test_save_to_disk_directory_gives_the_rows_of_load_from_disk(tmp_path, ingest):
    directory = tmp_path / "saved"
    features = {"id": datasets.Value("int64"), "image": datasets.Image()}
    columns = {"id": [1, 2, 3], "image": [{"bytes": make_solid_jpeg(), "path": None}] * 3}
    saved_dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    saved_dataset.save_to_disk(directory, num_shards=3)
    saved_dataset.select([2, 0]).save_to_disk(directory, num_shards=2)
    datasets.load_from_disk(directory).map(lambda row: {"id": 9})
    assert len(list(directory.glob("*.arrow"))) == 6
    ingest(directory, to=tmp_path / "data")
    assert [(row["id"], row["image"]["bytes"]) for row in read_rows(tmp_path / "data")] == [
        (3, make_solid_jpeg()),
        (1, make_solid_jpeg()),
    ]
