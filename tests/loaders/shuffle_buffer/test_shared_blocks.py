"""Mixtures of several selections of one dataset, which share the blocks that they read."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardmill.errors import CorruptionError, UsageError
from shardmill.loaders import Budget, Mixture, Pack, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution.pass_plan import open_context
from shardmill.loaders.shuffle_buffer.shared_blocks import create_block_readers
from tests.support.datasets import publish_tables
from tests.support.loading import collate_lists, write_incompressible_dataset
from tests.support.shards import write_parquet

pytestmark = pytest.mark.usefixtures("use_threads")

GROUP_COUNT = 5
DATASET_BYTES = 1_000_000


def create_table(row_count=1000):
    generator = np.random.default_rng(0)
    ids = np.arange(row_count)
    tokens = [np.full(generator.integers(200, 300), row_id, np.int32) for row_id in ids]
    return pa.table({"id": ids, "group": ids % GROUP_COUNT, "tokens": tokens})


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Its 20 blocks are compressed, so that all blocks in memory are in Arrow's pool."""
    directory = tmp_path_factory.mktemp("data")
    return publish_tables(directory, create_table(), block_bytes=DATASET_BYTES // 20, compression="zstd")


def create_mixture(urls, dataset_options=None, **options):
    datasets = [
        StreamingDataset(url, filter=pc.field("group") == group, **dataset_options or {})
        for group, url in enumerate(urls)
    ]
    return Mixture(datasets, cache_size=0, **options)


def count_fetched_bytes(dataset):
    loader = StreamingDataLoader(dataset, 20)
    assert sorted(row_id for batch in loader for row_id in batch["id"].tolist()) == list(range(1000))
    return loader.stats()["bytes_fetched"]


def open_block_readers(mixture):
    planner = mixture.components.planner
    plan = planner.create_plan(planner.get_epoch_start(0))
    context = open_context(plan.scans, core_count=1)
    return context, create_block_readers(plan, context)


@pytest.mark.parametrize(("shuffle", "buffer_fraction"), [(True, 1.5), (False, 0.4)])
def test_filters_fetch_each_block_once(url, shuffle, buffer_fraction):
    buffer_size = f"{int(buffer_fraction * DATASET_BYTES)}B"
    mixture = create_mixture([url] * GROUP_COUNT, shuffle=shuffle, shuffle_buffer=buffer_size)
    assert count_fetched_bytes(mixture) == count_fetched_bytes(StreamingDataset(url))


def test_filters_fetch_each_parquet_row_group_once(tmp_path):
    path = write_parquet(tmp_path / "rows.parquet", create_table(), row_group_size=250)
    mixture = create_mixture([path] * GROUP_COUNT, shuffle=True)
    assert count_fetched_bytes(mixture) == count_fetched_bytes(StreamingDataset(path))


@pytest.mark.parametrize(
    ("dataset_options", "loader_options"),
    [
        ({"columns": ["id"]}, {"batch_size": 50}),
        ({"pack": Pack("tokens", 1000)}, {"batch_size": 20}),
        ({"pack": Pack("tokens", 1000, split=False)}, {"batch_size": 20}),
        ({"columns": ["id", "tokens"]}, {"budget": Budget("tokens", 8000)}),
    ],
    ids=["rows", "split documents", "whole documents", "budget"],
)
def test_shared_blocks_yield_the_same_rows_as_separate_copies(url, tmp_path, dataset_options, loader_options):
    def read_mixture(urls):
        mixture = create_mixture(urls, dataset_options, shuffle=True, shuffle_buffer="600kB")
        loader = StreamingDataLoader(mixture, collate_fn=collate_lists, **loader_options)
        return list(loader), [origin["row"] for origin in loader.trace(1, epoch=0)]

    assert read_mixture([url, url]) == read_mixture([url, shutil.copytree(url, tmp_path / "copy")])


def test_cached_blocks_stay_within_the_unused_buffer_space(url):
    mixture = create_mixture([url] * GROUP_COUNT, shuffle=True, shuffle_buffer="400kB")
    context, readers = open_block_readers(mixture)
    with context:
        initial_bytes = pa.total_allocated_bytes()
        for block_index in range(18):
            readers[block_index % GROUP_COUNT]([block_index], None)
        # The datasets' own copies take a fifth of the buffer, and the rest has space for 6 blocks.
        assert 250_000 < pa.total_allocated_bytes() - initial_bytes < 330_000


def test_block_is_released_once_every_filter_has_read_it(url):
    context, readers = open_block_readers(create_mixture([url] * GROUP_COUNT, shuffle=True))
    with context:
        initial_bytes, cached_bytes = pa.total_allocated_bytes(), []
        for read_blocks in readers.values():
            read_blocks([0], None)
            cached_bytes.append(pa.total_allocated_bytes() - initial_bytes)
    assert [nbytes > 40_000 for nbytes in cached_bytes] == [True] * (GROUP_COUNT - 1) + [False]


def test_truncating_the_chunk_of_a_cached_block_is_an_error(tmp_path):
    url = write_incompressible_dataset(tmp_path, megabytes=1, block_bytes=500_000)
    context, readers = open_block_readers(Mixture([StreamingDataset(url, subset=0.5)] * 2))
    with context:
        readers[0]([0], None)
        for chunk in tmp_path.glob("chunks/*"):
            os.truncate(chunk, 1000)
        with pytest.raises(CorruptionError, match="cut short"):
            readers[1]([0], None)


def test_selections_of_blocks_that_lack_the_column_yield_nulls(tmp_path):
    url = publish_tables(tmp_path, {"id": range(10)}, {"id": [10, 11], "text": ["a", "b"]})
    datasets = [StreamingDataset(url, columns=["text"], subset=0.5) for _ in range(2)]
    assert [row["text"] for row in Mixture(datasets)].count(None) == 10


def test_packing_error_names_the_stored_row(tmp_path):
    table = {"group": [0, 1, 0, 1], "tokens": [[1, 2]] * 4, "labels": [[1, 2]] * 3 + [[1]]}
    url = publish_tables(tmp_path, table)
    mixture = create_mixture([url] * 2, {"pack": Pack(["tokens", "labels"], 2)})
    with pytest.raises(UsageError, match="Row 3 has 2 items"):
        list(mixture)
