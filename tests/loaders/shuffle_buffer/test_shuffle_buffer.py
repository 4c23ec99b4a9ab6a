"""Values large enough to be gathered as views, from blocks large enough to be memory-mapped."""

import os
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.loaders import Pack, StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.loading import flatten, write_incompressible_dataset
from tests.support.servers import wait_until
from tests.support.shards import write_parquet

pytestmark = pytest.mark.integration

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "text": pa.string(),
        "data": pa.binary(),
        "vector": pa.list_(pa.float32()),
        "grid": pa.list_(pa.list_(pa.int16(), 2)),
        "pair": pa.list_(pa.int8()),
    }
)


def make_table(values):
    rows = [
        {"id": n, "text": text, "data": data, "vector": [n / 2] * 80, "grid": [[n, -n]] * 4, "pair": [1, 2]}
        for n, (text, data) in enumerate(values)
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def split_batch(batch):
    columns = [column if isinstance(column, list) else column.tolist() for column in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.none() | st.text(max_size=30), st.none() | st.binary(max_size=30)), min_size=2))
def test_shuffling_preserves_short_long_and_null_values(tmp_path_factory, values):
    table, directory = make_table(values * 5), tmp_path_factory.mktemp("data")
    dataset_url = publish_tables(
        directory / "dataset", table[:3].drop_columns("data"), table[3:], block_bytes=3000
    )
    expected = [row | {"data": None} if row["id"] < 3 else row for row in table.to_pylist()]
    parquet_url = write_parquet(
        directory / "a.parquet", pa.Table.from_pylist(expected, SCHEMA), row_group_size=7
    )
    for url in (dataset_url, parquet_url):
        dataset = StreamingDataset(url, shuffle=True, shuffle_buffer="100kB")
        for rows in (
            [row | {"vector": row["vector"].tolist()} for row in dataset],
            flatten(map(split_batch, StreamingDataLoader(dataset, 4))),
        ):
            assert sorted(rows, key=lambda row: row["id"]) == expected


def test_values_gathered_as_views_are_complete(tmp_path):
    table = make_table([(f"é{n}" * 2000, None if n % 7 == 0 else bytes([n]) * 9000) for n in range(50)])
    loader = StreamingDataLoader(
        StreamingDataset(publish_tables(tmp_path, table, block_bytes=50_000), shuffle=True), 8
    )
    assert sorted(flatten(map(split_batch, loader)), key=lambda row: row["id"]) == table.to_pylist()


def test_workers_receive_copies_of_the_values_instead_of_views(tmp_path):
    table = make_table([("some text that is no short one", b"x" * 20)] * 50)
    dataset = StreamingDataset(publish_tables(tmp_path, table, block_bytes=3000), shuffle=True)
    rows = flatten(StreamingDataLoader(dataset, 8, num_workers=1, batch_transform=split_batch))
    assert sorted(rows, key=lambda row: row["id"]) == table.to_pylist()


def test_a_ragged_parquet_column_inferred_as_a_tensor_is_an_error(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"x": [[1.0] * n for n in (80, 80, 79, 81)]}, row_group_size=2)
    with pytest.raises(ShardmillError, match="a list whose length is not 80"):
        list(StreamingDataLoader(StreamingDataset(tmp_path), 4))


def get_mapped_nbytes(directory):
    return sum(region.size for region in psutil.Process().memory_maps() if str(directory) in region.path)


@pytest.mark.usefixtures("use_threads")
def test_packing_a_few_selected_tokens_keeps_no_block_mapped(tmp_path):
    ids = np.arange(400)
    table = {"id": ids, "tokens": [np.full(10_000 if n % 10 else 5, n, np.int32) for n in ids]}
    url = publish_tables(tmp_path, table, block_bytes=400_000, compression="none")
    is_short = pc.field("id").isin(ids[::10])
    batches = iter(StreamingDataLoader(StreamingDataset(url, filter=is_short, pack=Pack("tokens", 200))))
    assert next(batches)["tokens"].tolist() == [ids[::10].repeat(5).tolist()]
    assert get_mapped_nbytes(tmp_path) == 0


@pytest.mark.usefixtures("use_threads")
def test_a_lane_maps_less_than_twice_its_buffer_size_and_unmaps_at_the_end(tmp_path):
    url = write_incompressible_dataset(tmp_path, megabytes=60, block_bytes=300_000)
    loader = StreamingDataLoader(StreamingDataset(url, shuffle=True, shuffle_buffer="10MB"), 64)
    sizes = [get_mapped_nbytes(tmp_path) for step, _ in enumerate(loader) if step % 20 == 10]
    assert 5e6 < max(sizes) < 20e6
    assert get_mapped_nbytes(tmp_path) == 0


@pytest.mark.usefixtures("use_threads")
def test_truncating_a_mapped_chunk_is_an_error(tmp_path):
    batches = iter(
        StreamingDataLoader(
            StreamingDataset(write_incompressible_dataset(tmp_path, 40, 20_000, 10**6), shuffle=True), 8
        )
    )
    assert len(list(islice(batches, 20))) == 20
    wait_until(lambda: psutil.Process().cpu_percent(0.2) < 5, "read-ahead to end")
    for chunk in tmp_path.glob("chunks/*"):
        os.truncate(chunk, 1000)
    with pytest.raises(ShardmillError, match="cut short"):
        list(batches)
