"""Metadata tables that describe media files."""

import datetime
import decimal
import shutil

import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.format.csv.options import CsvOptions
from shardmill.format.version import Version
from shardmill.table.records import SampleRecord
from shardmill.tasks.executors.auto_executor import AutoExecutor
from shardmill.tasks.maintenance.verify import verify_dataset
from shardmill.tasks.planning.file_sets import restore_samples
from tests.support.ingestion import read_rows
from tests.support.media import encode_image, make_pixels, make_solid_jpeg
from tests.support.shards import encode_jsonl, write_parquet

pytestmark = pytest.mark.integration

JPEG = make_solid_jpeg()
MASKS = [encode_image(make_pixels(4, height), "PNG") for height in (4, 5)]


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def assert_repairable(scheduler):
    def assert_rows_survive_repair():
        expected_rows = read_rows("data")
        shutil.rmtree("data/chunks")
        with AutoExecutor(scheduler=scheduler) as executor:
            assert verify_dataset("data", executor, repair=True).ok
        assert read_rows("data") == expected_rows

    return assert_rows_survive_repair


@pytest.mark.parametrize(
    "table",
    [
        b"file_name;count;zip\na.jpg;3;01234\n",
        b"file_name\tcount\tzip\na.jpg\t3\t01234\n",
        b"File_Name,count,zip\na.jpg,3,01234\n",
        b"count, file_name, zip\n3, a.jpg, 01234\n",
        b"file_name,count,zip\na.jpg,3,01234\n,,\n,,\n",
    ],
)
def test_csv_variants_yield_typed_columns(write_files, ingest, table):
    write_files({"a.jpg": JPEG, "metadata.csv": table})
    ingest("raw", to="data")
    assert read_rows("data") == [{"__key__": "a", "jpg": JPEG, "count": 3, "zip": "01234"}]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"File Name,tag\na.jpg,x\n", "line 2.*only 'File Name'"),
        (b"Pet photos\nfile_name,tag\na.jpg,x\n", "'Pet photos'.*skip_lines"),
        (b"file_name,tag,tag\na.jpg,x,y\n", "2 columns named 'tag'"),
        (b"file_name,tag\na.jpg,x\nfile_name,tag\n", "line 3: it repeats the header"),
        (b"file_name,tag\n,x\n", '"file_name" is empty'),
        (b"file_name,mask_file_name\na.jpg,../b.png\n", "below the directory"),
        (b"file_name,mask,mask_file_name\na.jpg,x,b.png\n", 'gives the column "mask"'),
        (b"file_name,mask_file_name\na.jpg,b.png\n", r"b\.png, which does not exist"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(write_files, ingest, table, message):
    write_files({"a.jpg": JPEG, "metadata.csv": table})
    with pytest.raises(ShardmillError, match=message):
        ingest("raw", to="data")


def test_csv_column_keeps_its_type_in_later_runs_and_repairs(write_files, ingest, assert_repairable):
    write_files({"a.jpg": JPEG, "metadata.csv": b"Title\nfile_name,zip,n\na.jpg,12345,1\nb.jpg,01234,2\n"})
    ingest("raw", to="data", csv={"skip_lines": 1})
    write_files(
        {
            "b.jpg": make_solid_jpeg(40),
            "metadata.csv": b"Title\nfile_name,zip,n\na.jpg,12345,1\nb.jpg,54321,2\n",
        }
    )
    ingest("raw", to="data", csv={"skip_lines": 1})
    assert [(row["zip"], row["n"]) for row in read_rows("data")] == [("12345", 1), ("54321", 2)]
    assert_repairable()


def test_set_without_a_csv_schema_is_restored_with_text_values(tmp_path, write_files):
    write_files({"a.jpg": JPEG, "metadata.csv": b"file_name,count\na.jpg,3\n"})
    record = SampleRecord(
        str(tmp_path / "raw/a"), [".jpg"], 0, "", "", "{}", str(tmp_path / "raw/metadata.csv")
    )
    [sample] = restore_samples([record], None, CsvOptions(), b"")
    assert sample.metadata_row.json_values == '{"count": "3"}'


def test_parquet_metadata_keeps_its_values_and_number_types(tmp_path, write_files, ingest, assert_repairable):
    columns = {
        "count": pa.array([3, None], pa.int16()),
        "vector": pa.array([[0.1], [0.5]], pa.list_(pa.float32())),
        "time": [datetime.datetime(2024, 1, 2, tzinfo=datetime.UTC)] * 2,
        "price": [decimal.Decimal("1.10")] * 2,
        "digest": [b"\xff", b""],
        "objects": [{"bbox": [[1, 2]]}] * 2,
    }
    write_files({"a.jpg": JPEG, "b.jpg": JPEG})
    write_parquet(tmp_path / "raw/metadata.parquet", pa.table({"file_name": ["a.jpg", "b.jpg"], **columns}))
    ingest("raw", to="data")
    assert read_rows("data") == pa.table({"__key__": ["a", "b"], "jpg": [JPEG] * 2, **columns}).to_pylist()
    schema = next(Version.open("data").scan()).schema
    assert (schema.field("count").type, schema.field("vector").type.value_type) == (pa.int16(), pa.float32())
    assert_repairable()


def test_parquet_without_a_path_column_is_a_shard(tmp_path, write_files, ingest):
    write_files({"logo.jpg": JPEG})
    write_parquet(tmp_path / "raw/metadata.parquet", pa.table({"id": [1]}))
    ingest("raw", to="data")
    assert read_rows("data") == [{"id": 1}]


@pytest.mark.parametrize("parent", ["", "data/"])
def test_metadata_above_a_split_is_joined(write_files, ingest, caplog, assert_repairable, parent):
    table = f"file_name,caption\n{parent}train/a.jpg,cat\n{parent}test/b.jpg,dog\n".encode()
    write_files({f"{parent}train/a.jpg": JPEG, f"{parent}test/b.jpg": JPEG, "metadata.csv": table})
    ingest(f"raw/{parent}train", to="data")
    assert read_rows("data") == [{"__key__": "a", "jpg": JPEG, "caption": "cat"}]
    assert "No sample" not in caplog.text
    assert_repairable()


def test_metadata_above_a_split_is_joined_in_a_bucket(tmp_path, ingest, bucket, s3):
    table = b"file_name,mask_file_name\ntrain/a.jpg,masks/a.png\n"
    for name, content in {"train/a.jpg": JPEG, "masks/a.png": MASKS[0], "metadata.csv": table}.items():
        s3.pipe(f"{bucket}/{name}", content)
    ingest(f"{bucket}/train", to="data")
    assert read_rows("data") == [{"__key__": "a", "jpg": JPEG, "mask": MASKS[0]}]


def test_unrelated_or_excluded_table_above_a_split_is_ignored(write_files, ingest):
    write_files({"train/a.jpg": JPEG, "metadata.csv": b"speaker,age\nx,1\n", "metadata.jsonl": b"{"})
    ingest("raw/train", to="data", exclude="metadata.jsonl")
    assert read_rows("data") == [{"__key__": "a", "jpg": JPEG}]


def test_referenced_file_is_a_column_that_follows_changes(tmp_path, write_files, ingest, assert_repairable):
    table = b"file_name,mask_file_name\nimages/a.jpg,masks/a.png\nimages/b.jpg,masks/b.png\nimages/c.jpg,\n"
    write_files({f"images/{stem}.jpg": JPEG for stem in "abc"})
    write_files({"masks/a.png": MASKS[0], "masks/b.png": MASKS[0], "metadata.csv": table})
    ingest("raw", to="data")
    assert [row["mask"] for row in read_rows("data")] == [MASKS[0], MASKS[0], None]
    assert not ingest("raw", to="data").published
    write_files({"masks/b.png": MASKS[1]})
    ingest("raw", to="data")
    assert [row["mask"] for row in read_rows("data")] == [MASKS[0], MASKS[1], None]
    assert_repairable()
    (tmp_path / "raw/masks/a.png").unlink()
    assert ingest("raw", to="data").plan["vanished"] == [str(tmp_path / "raw/images/a.jpg")]


def test_path_columns_may_be_lists_or_nested_and_need_no_file_name(write_files, ingest):
    row = {
        "input_file_name": "a.jpg",
        "view_file_names": ["a.png", "b.png"],
        "edit": [{"file_name": "b.png"}],
    }
    write_files({"a.jpg": JPEG, "a.png": MASKS[0], "b.png": MASKS[1], "metadata.jsonl": encode_jsonl([row])})
    ingest("raw", to="data")
    assert read_rows("data") == [{"__key__": "a", "input": JPEG, "view": MASKS, "edit": [{"file": MASKS[1]}]}]
