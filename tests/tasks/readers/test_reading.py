"""Behaviour that all file formats share: hashing, progress, truncation and Hive columns."""

import gzip
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
import zstandard

from shardmill.discover.formats import detect_format, get_format
from shardmill.errors import BadShardError, NotFoundError
from shardmill.format.parquet.canonical_types import canonicalize_schema
from shardmill.tasks.readers.reading import compute_content_hash, read_shard
from shardmill.tasks.readers.rows import ReadOptions
from shardmill.tasks.readers.shard_bytes import ShardBytes
from tests.support.shards import write_bytes, write_jsonl, write_parquet, write_tar
from tests.tasks.readers.helpers import is_equivalent, make_shard, read_shards

pytestmark = pytest.mark.integration

ROWS = [{"__key__": f"{index}", "txt": random.Random(index).randbytes(20).hex()} for index in range(20)]
STREAMED_NAMES = [
    "a.jsonl.zst",
    "a.ndjson.gz",
    "a.jsonl.bz2",
    "a.jsonl.xz",
    "a.json",
    "a.tar",
    "a.tgz",
    "a.tar.zstd",
]
NAMES = [*STREAMED_NAMES, "a.parquet"]


def write_shard(path, rows=ROWS):
    format_name = detect_format(str(path))
    if format_name == "tar":
        return write_tar(path, {f"{row['__key__']}.txt": row["txt"] for row in rows})
    if format_name == "parquet":
        return write_parquet(path, pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(ROWS[0], pa.string()))))
    return write_jsonl(path, rows) if format_name == "jsonl" else write_bytes(path, json.dumps(rows).encode())


@pytest.mark.parametrize(
    ("url", "unit"),
    [
        ("A.JSONL.ZST", "line"),
        ("s3://bucket/what?.tgz", "sample"),
        ("https://host/a.pq?X-Amz-Signature=x.tar", "row"),
        ("a.snappy.parquet", "row"),
        ("a.parquet.crc", None),
        ("a.parquet.gzip", "row"),
        ("part.0.parq", "row"),
        ("a.csv.gz", "line"),
        ("a.xml.gz", None),
        ("a.tar/README", None),
    ],
)
def test_format_is_detected_from_the_name(url, unit):
    format_name = detect_format(url)
    assert (format_name and get_format(format_name).position_unit) == unit


@pytest.mark.parametrize("name", NAMES)
def test_each_format_gives_its_rows_progress_and_hash(tmp_path, name):
    shard = pickle.loads(pickle.dumps(make_shard(write_shard(tmp_path / "caf\u00e9 [1]" / name))))
    progress = []
    shard_bytes = ShardBytes(shard, None, progress.append)
    assert [row for rows in read_shard(shard_bytes, ReadOptions()) for row in rows.batch.to_pylist()] == ROWS
    assert sum(progress) == shard.file.size
    expected = xxhash.xxh3_128_hexdigest((tmp_path / "caf\u00e9 [1]" / name).read_bytes())
    assert shard_bytes.content_hash == compute_content_hash(shard) == expected


@pytest.mark.parametrize("name", [*NAMES, "a.jsonl"])
def test_shard_without_rows_is_valid(tmp_path, name):
    shard = make_shard(write_shard(tmp_path / name, []))
    shard_bytes = ShardBytes(shard)
    assert sum(rows.read_count for rows in read_shard(shard_bytes, ReadOptions())) == 0
    assert shard_bytes.content_hash == compute_content_hash(shard)


@pytest.mark.parametrize("name", ["a.jsonl.zst", "a.json.gz", "a.tar", "a.parquet"])
def test_zero_byte_shard_is_rejected(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(BadShardError, match="zero bytes"):
        read_shards(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.zst", "a.tar", "a.tgz", "a.parquet"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html>\n<html>" + b"Sign in. " * 99, "HTML page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "XML document"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=["html", "xml", "lfs"],
)
def test_error_page_or_lfs_pointer_is_diagnosed(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BadShardError, match=cause):
        read_shards(tmp_path / name)


@pytest.mark.parametrize("name", NAMES)
def test_truncation_at_any_offset_is_detected(tmp_path, name):
    path = write_shard(tmp_path / name)
    content = path.read_bytes()
    end = len(ROWS) * 1024 + 512 if name == "a.tar" else len(content)  # Only padding follows the end marker.
    boundaries = range(512, end, 512)
    for offset in {*boundaries, *range(end - 20, end), *random.Random(0).sample(range(1, end), 200)}:
        path.write_bytes(content[:offset])
        with pytest.raises(BadShardError):
            read_shards(path)


def test_uncompressed_jsonl_truncated_inside_a_line_is_rejected(tmp_path):
    path = write_shard(tmp_path / "a.jsonl")
    content = path.read_bytes()
    for offset in random.Random(0).sample(range(1, len(content)), 200):
        path.write_bytes(content[:offset])
        line_number = content.count(b"\n", 0, offset) + 1
        if b"\n" in content[offset - 1 : offset + 1]:
            assert read_shards(path).reject_reasons == []
        else:
            with pytest.raises(
                BadShardError, match=f"truncated: it stops in the middle of line {line_number}"
            ):
                read_shards(path)


def test_partition_values_become_text_columns(tmp_path):
    rows = read_shards(write_shard(tmp_path / "a.parquet"), partitions={"lang": "007", "split": None}).rows
    assert rows == [{**row, "lang": "007", "split": None} for row in ROWS]


def test_column_may_equal_its_partition_but_not_contradict_it(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"month": [7]})
    assert read_shards(path, partitions={"month": "07"}).rows == [{"month": 7}]
    for value in ("08", "July"):
        with pytest.raises(BadShardError, match=f'month={value}, but its own column "month" holds 7'):
            read_shards(path, partitions={"month": value})


def test_missing_file_raises_not_found_error(tmp_path):
    for name in NAMES:
        shard = make_shard(write_shard(tmp_path / name))
        (tmp_path / name).unlink()
        with pytest.raises(NotFoundError, match=name):
            read_shards(shard)


def test_public_parquet_files_match_pyarrow(samples):
    paths = sorted(samples.glob("parquet-testing/*.parquet"))
    assert len(paths) > 40
    for path in paths:
        expected = pq.read_table(path, coerce_int96_timestamp_unit="us")
        result = read_shards(path)
        assert len(result.rows) == expected.num_rows, path
        if expected.num_rows:
            assert result.schema == canonicalize_schema(expected.schema), path
            assert result.table.equals(expected.cast(result.schema)) or is_equivalent(
                result.rows, expected.to_pylist()
            )


def test_public_jsonl_files_match_the_json_module(samples):
    paths = sorted(samples.glob("dolma/*.json*"))
    assert len(paths) == 3
    for path in paths:
        with (gzip if path.suffix == ".gz" else zstandard).open(path, "rt", encoding="utf-8") as lines:
            assert is_equivalent(
                read_shards(path).rows, [json.loads(line_number) for line_number in lines]
            ), path


@pytest.mark.parametrize("name", ["compressed.tar", "mpdata.tar", "sample.tgz"])
def test_public_tars_match_webdataset(samples, name):
    from webdataset import autodecode, tariterators

    path = samples / "webdataset" / name
    with path.open("rb") as stream:
        reference_samples = list(
            tariterators.group_by_keys(tariterators.tar_file_expander([{"url": "", "stream": stream}]))
        )
    decoder = autodecode.Decoder([])
    expected = [
        {
            field: decoder.decode1(field, value) if field in ("cls", "txt.gz") else value
            for field, value in sample.items()
            if field not in ("__url__", "__local_path__")
        }
        for sample in reference_samples
    ]
    assert read_shards(path).rows == expected
