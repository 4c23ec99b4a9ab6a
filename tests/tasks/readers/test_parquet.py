"""The Parquet reader."""

import datetime
import json
import random
from decimal import Decimal
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import BadShardError
from shardmill.format import types
from shardmill.format.parquet import file as parquet_file
from shardmill.tasks.readers import parquet
from shardmill.tasks.readers.reading import compute_content_hash, read_shard
from shardmill.tasks.readers.rows import ReadOptions
from shardmill.tasks.readers.shard_bytes import ShardBytes, sum_hashes
from tests.support.effort import get_repeat_count
from tests.support.shards import write_parquet
from tests.tasks.readers.helpers import is_equivalent, iter_rows, make_shard, read_shards

pytestmark = pytest.mark.integration

UNEVEN_TABLE = pa.Table.from_batches(
    pa.record_batch({"id": range(start, stop), "grid": [[[n / 2], []] for n in range(start, stop)]})
    for start, stop in [(0, 1), (1, 700), (700, 703), (703, 2000)]
)


def write_uneven_row_groups(path):
    with pq.ParquetWriter(path, UNEVEN_TABLE.schema, compression="zstd") as writer:
        for batch in UNEVEN_TABLE.to_batches():
            writer.write_batch(batch)
    return path


@pytest.mark.parametrize("max_in_memory_bytes", [0, 2**20])
@pytest.mark.parametrize(("target_bytes", "expected_span_count"), [(1, 4), (3000, 2), (2**30, 1)])
def test_spans_cover_every_row_and_byte_once_and_sum_to_the_file_hash(
    tmp_path, monkeypatch, target_bytes, expected_span_count, max_in_memory_bytes
):
    shard = make_shard(write_uneven_row_groups(tmp_path / "a.parquet"))
    expected_hash = compute_content_hash(shard)
    monkeypatch.setattr(parquet, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    spans = parquet.split_shard(shard, target_bytes)
    progress = []
    span_readers = [ShardBytes(shard, span.row_groups, progress.append) for span in spans]
    row_batches = [rows for span_reader in span_readers for rows in read_shard(span_reader, ReadOptions())]
    assert len(spans) == expected_span_count
    assert pa.Table.from_batches(rows.batch for rows in row_batches).equals(UNEVEN_TABLE)
    assert [position for rows in row_batches for position in rows.positions] == list(range(1, 2001))
    assert sum(progress) == sum(span.stop - span.start for span in spans) == shard.file.size
    assert sum_hashes(span_reader.content_hash for span_reader in span_readers) == expected_hash


def test_large_row_group_of_repeated_values_is_read_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "BATCH_BYTES", 2**20)
    path = write_parquet(tmp_path / "a.parquet", {"texts": [["x" * 4000]] * 10_000})
    assert path.stat().st_size < 2**15
    sizes = [rows.batch.nbytes for rows in iter_rows(make_shard(path))]
    assert sum(sizes) > 40_000_000
    assert max(sizes) < 2**21


def test_files_with_different_columns_are_merged_by_name(tmp_path):
    first = write_parquet(tmp_path / "a.pq", {"id": pa.array([1], pa.int8()), "x": [2**53 + 1]})
    second = write_parquet(tmp_path / "b.pq", {"x": [0.5], "new": ["n"], "id": [2**40]})
    assert read_shards(first, second).rows == [
        {"id": 1, "x": 2**53 + 1, "new": None},
        {"id": 2**40, "x": 0.5, "new": "n"},
    ]


@pytest.mark.parametrize(
    "timestamp", [np.datetime64("9999-12-31T23:59:59.000001"), np.datetime64("2020-01-02T03:04:05.123456789")]
)
def test_int96_timestamps_keep_distant_years_and_nanoseconds(tmp_path, timestamp):
    times = pa.array(np.array([timestamp]))
    table = pa.table({"at": times, "inside": pa.StructArray.from_arrays([times, times], ["a", "b"])})
    path = write_parquet(
        tmp_path / "a.parquet", table, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert read_shards(path).table.equals(table)


def test_raw_record_is_readable_json(tmp_path):
    rows = [
        {"id": n, "image": b"\xff", "day": datetime.date(2020, 1, 2), "x": Decimal("1.50")} for n in (1, 2)
    ]
    (parsed_rows,) = iter_rows(make_shard(write_parquet(tmp_path / "a.parquet", rows)))
    assert json.loads(parsed_rows.get_raw_record(2)) == {
        "id": 2,
        "image": "/w==",
        "day": "2020-01-02",
        "x": "1.50",
    }


def test_page_checksum_mismatch_rejects_the_shard(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    path = write_parquet(tmp_path / "a.parquet", {"text": ["intact"]}, **options)
    path.write_bytes(path.read_bytes().replace(b"intact", b"broken"))
    with pytest.raises(BadShardError, match="checksum"):
        read_shards(path)


def test_truncated_file_is_rejected(tmp_path):
    path = write_uneven_row_groups(tmp_path / "a.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(BadShardError, match="truncated"):
        read_shards(path)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pa.table([[1], [2]], names=["a", "a"]), "two columns named 'a'"),
        (pa.table({"a": pa.array([b"caf\xe9"]).view(pa.string())}), "text that is not UTF-8"),
        (pa.table({name: [1] for name in "abcd"}), "more than 3 columns"),
        (pa.table({"a": [json.loads('{"a":' * 70 + "1" + "}" * 70)]}), "nested more than"),
    ],
    ids=["names", "text", "columns", "depth"],
)
def test_unsupported_table_is_rejected(tmp_path, monkeypatch, table, cause):
    monkeypatch.setattr(types, "MAX_COLUMNS", 3)
    with pytest.raises(BadShardError, match=cause):
        read_shards(write_parquet(tmp_path / "a.parquet", table, store_schema=False))


LEAVES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint8(), st.integers(0, 255)),
    (pa.float32(), st.floats(width=32)),
    (pa.bool_(), st.booleans()),
    (pa.large_string(), st.text(max_size=20)),
    (pa.string_view(), st.text(max_size=20)),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from(["cat", "dog"])),
    (pa.large_binary(), st.binary(max_size=5)),
    (pa.decimal128(20, 3), st.decimals(-(10**16), 10**16, places=3)),
    (pa.timestamp("us"), st.datetimes()),
    (pa.date32(), st.dates()),
]


def make_nested_strategy(inner):
    def wrap_column(column):
        data_type, non_null_values = column
        values = non_null_values | st.none()
        pairs = st.dictionaries(st.text(max_size=2), values, max_size=2).map(
            lambda mapping: list(mapping.items())
        )
        image = st.fixed_dictionaries({"bytes": st.binary(max_size=3), "value": values})
        return st.sampled_from(
            [
                (pa.list_(data_type), st.lists(values, max_size=3)),
                (pa.large_list(data_type), st.lists(values, max_size=3)),
                (pa.map_(pa.string(), data_type), pairs),
                (pa.struct([pa.field("bytes", pa.binary(), nullable=False), ("value", data_type)]), image),
            ]
        )

    return inner.flatmap(wrap_column)


@settings(max_examples=get_repeat_count(80, 800))
@given(
    columns=st.lists(
        st.recursive(st.sampled_from(LEAVES), make_nested_strategy, max_leaves=3), min_size=1, max_size=3
    ),
    data=st.data(),
)
def test_arbitrary_tables_round_trip_under_any_sharding(tmp_path_factory, columns, data):
    schema = pa.schema({f"c{n}": data_type for n, (data_type, _) in enumerate(columns)})
    row = st.fixed_dictionaries({f"c{n}": values | st.none() for n, (_, values) in enumerate(columns)})
    files = data.draw(st.lists(st.lists(row, max_size=4), min_size=1, max_size=2))
    directory = tmp_path_factory.mktemp("tables")
    paths = []
    for index, rows in enumerate(files):
        file_schema = pa.schema(random.Random(index).sample(list(schema), len(schema)))
        paths.append(directory / f"{index}.pq")
        with pq.ParquetWriter(paths[-1], file_schema) as writer:
            # Each row group is built apart, because pyarrow's writer cannot slice nested string views.
            for group in list(batched(rows, data.draw(st.integers(1, 4)), strict=False)) or [()]:
                writer.write_table(pa.Table.from_pylist(list(group), file_schema))
    assert is_equivalent(read_shards(*paths).rows, [row for rows in files for row in rows])
