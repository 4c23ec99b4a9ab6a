"""CSV shards in a dataset: discovery, types across shards and runs, and repair."""

import datetime
import shutil

import pytest

from shardmill.errors import ShardmillError
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.verify import verify_dataset
from tests.support.ingestion import read_ids, read_rows, write_ids
from tests.support.media import make_solid_jpeg


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def describe_types(row):
    return {"types": " ".join(type(value).__name__ for value in row.values())}


def test_column_has_one_type_in_all_shards_and_runs_and_after_repair(write_files, ingest, scheduler):
    write_files({"a.csv": b"zip;score\n12345;1\n", "b.tsv.zst": b"score\tzip\n0,5\t01234\n"})
    ingest("raw", to="data", csv={"decimal": ","})
    write_files({"c.csv.gz": b"zip,score\n54321,2\n"})
    assert ingest("raw", to="data", csv={"decimal": ","}).shards_converted == 1
    expected_rows = [
        {"zip": "12345", "score": 1.0},
        {"zip": "01234", "score": 0.5},
        {"zip": "54321", "score": 2.0},
    ]
    assert repr(read_rows("data")) == repr(expected_rows)
    shutil.rmtree("data/chunks")
    with AutoExecutor(scheduler=scheduler) as executor:
        assert verify_dataset("data", executor, repair=True).ok
    assert repr(read_rows("data")) == repr(expected_rows)
    with pytest.raises(ShardmillError, match=r"csv was .*decimal"):
        ingest("raw", to="data")


def test_transform_receives_the_same_types_in_later_runs(write_files, ingest):
    write_files({"a.csv": b"zip,count\n01234,1\n"})
    ingest("raw", to="data", transform=f"{__name__}:describe_types")
    write_files({"b.csv": b"zip,count\n12345,2\n"})
    ingest("raw", to="data", transform=f"{__name__}:describe_types")
    assert read_rows("data") == [{"types": "str int"}] * 2


def test_append_rejects_only_the_rows_that_do_not_fit_the_column(write_files, ingest):
    write_files({"a.csv": b"id\n1\n"})
    ingest("raw", to="data")
    write_files({"b.csv": b"id\n2\n007\n3\n"})
    with pytest.raises(ShardmillError, match="""line 3: "id" is '007', but the column is int64"""):
        ingest("raw", to="data")
    ingest("raw", to="data", max_rejected_rows=1)
    assert read_ids("data") == [1, 2, 3]
    ingest("raw", to="data", rebuild=True)
    assert read_ids("data") == ["1", "2", "007", "3"]


def test_declared_types_decide_how_cells_are_parsed(write_files, ingest):
    rows = [b'1.10,2024-01-02,"[1, 2]",18446744073709551615', b"1,01/02/2024,[],1", b"1,2024-01-02,[,1"]
    write_files({"a.csv": b"\n".join([b"version,day,tokens,hash", *rows, b""])})
    types = {"version": "string", "day": "date32[day]", "tokens": "list<int16>", "hash": "uint64"}
    assert ingest("raw", to="data", columns=types, max_rejected_rows=2).rows_rejected == 2
    assert read_rows("data") == [
        {"version": "1.10", "day": datetime.date(2024, 1, 2), "tokens": [1, 2], "hash": 2**64 - 1}
    ]


def test_rejected_shard_affects_no_type(write_files, ingest):
    write_files({"a.csv": b"id\n1\n", "b.csv": b'id\nx\n"cut\n'})
    assert ingest("raw", to="data", max_rejected_shards=1).shards_rejected == 1
    assert read_ids("data") == [1]


def test_csv_beside_other_shards_is_read_only_on_request(tmp_path, write_files, ingest):
    shard_path = write_ids(tmp_path / "raw/a.jsonl", [1])
    write_files({"stats.csv": b"id\n2\n"})
    ingest("raw", to="data")
    ingest("raw", to="named", format="csv")
    assert (read_ids("data"), read_ids("named")) == ([1], [1, 2])
    shard_path.unlink()
    with pytest.raises(ShardmillError, match="format: csv"):
        ingest("raw", to="data")
    ingest("raw/*.csv", to="data")
    assert read_ids("data") == [1, 2]


def test_csv_beside_media_and_metadata_without_media_are_no_shards(write_files, ingest):
    write_files({"metadata.csv": b"file_name,id\na.jpg,1\n"})
    with pytest.raises(ShardmillError, match="gives no shard"):
        ingest("raw", to="data")
    write_files({"a.jpg": make_solid_jpeg(), "labels.csv": b"id\n2\n"})
    ingest("raw", to="data")
    assert read_rows("data") == [{"__key__": "a", "jpg": make_solid_jpeg(), "id": 1}]


def test_format_names_files_with_another_suffix_and_splits_stay_apart(write_files, ingest):
    write_files({"train.csv": b"id\n1\n", "test.csv": b"id\n2\n", "export.txt": b"id\tx\n3\ty\n"})
    with pytest.raises(ShardmillError, match="several splits"):
        ingest("raw", to="data")
    ingest("raw/*.txt", to="data", format="csv")
    assert read_ids("data") == [3]
