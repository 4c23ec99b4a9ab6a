"""Mixtures whose datasets have no memory for a complete block each."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from shardmill.loaders import Mixture, Pack, StreamingDataLoader, StreamingDataset
from shardmill.loaders.execution.pass_plan import open_context
from shardmill.loaders.plan import buffer_limits
from shardmill.loaders.shuffle_buffer.epoch_stream import EpochStream
from tests.support.datasets import publish_tables
from tests.support.loading import collate_lists

pytestmark = pytest.mark.usefixtures("use_threads")

DATASET_COUNT = 4
ROW_COUNT = 150
BLOCK_BYTES = 100_000


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    """Datasets of 3 compressed blocks, so that all blocks in memory are in Arrow's pool."""
    generator = np.random.default_rng(0)
    urls = []
    for first_id in range(0, DATASET_COUNT * ROW_COUNT, ROW_COUNT):
        ids = np.arange(first_id, first_id + ROW_COUNT)
        tokens = [
            1000 * row_id + np.arange(generator.integers(330), dtype=np.int32) for row_id in ids.tolist()
        ]
        table = {"id": ids, "tokens": tokens, "labels": [-row.astype(np.int64) for row in tokens]}
        directory = tmp_path_factory.mktemp("data")
        urls.append(publish_tables(directory, table, block_bytes=BLOCK_BYTES, compression="zstd"))
    return urls


def create_mixture(urls, dataset_options, **options):
    datasets = [StreamingDataset(url, version=1, **dataset_options) for url in urls]
    return Mixture(datasets, shuffle_buffer="10kB", dataset_column="dataset", **{"shuffle": True} | options)


def read_rank(mixture):
    """Return the batches of a pass that resumes after 2 steps, the trace of a step, and the bytes fetched."""
    loader = StreamingDataLoader(mixture, 16, collate_fn=collate_lists)
    loader.skip(2)
    return list(loader), loader.trace(3, epoch=0, rank=0), loader.stats()["bytes_fetched"]


@pytest.mark.parametrize(
    ("dataset_options", "options"),
    [
        ({}, {"repeats": [1, 2, 1, 0]}),
        ({}, {"shuffle": False}),
        ({"filter": pc.field("id") != 7}, {"rank": 1, "world_size": 2, "lanes": 3}),
        ({"pack": Pack(["tokens", "labels"], 300)}, {}),
    ],
    ids=["repeats", "unshuffled", "shared lanes", "packed"],
)
def test_slices_yield_the_same_batches_as_blocks(urls, monkeypatch, dataset_options, options):
    *expected, unsliced_bytes = read_rank(create_mixture(urls, dataset_options, **options))
    monkeypatch.setattr(buffer_limits, "_RESERVE_BYTES", 3 * BLOCK_BYTES)
    *actual, sliced_bytes = read_rank(create_mixture(urls, dataset_options, **options))
    assert actual == expected
    # A block has at most 3 slices. A slice of sequences also reads the next block.
    max_read_count = 6 if "pack" in dataset_options else 3
    assert unsliced_bytes < sliced_bytes <= max_read_count * unsliced_bytes


@pytest.mark.parametrize("pack", [None, Pack(["tokens", "labels"], 300)], ids=["rows", "packed"])
@pytest.mark.parametrize("reserve_blocks", [2, 9])
def test_buffered_bytes_stay_within_the_reserve(urls, monkeypatch, pack, reserve_blocks):
    monkeypatch.setattr(buffer_limits, "_RESERVE_BYTES", reserve_blocks * BLOCK_BYTES)
    components = create_mixture(urls, {"pack": pack}).components
    plan = components.planner.create_plan(components.planner.get_epoch_start(0))
    layout = components.create_builder(plan.scans).create_layout()
    initial_bytes, buffered_bytes = pa.total_allocated_bytes(), []
    with open_context(plan.scans, core_count=1) as context:
        stream = EpochStream(plan, layout, context)
        for positions in np.array_split(np.arange(components.planner.element_count), 30):
            gather_plan = stream.load_elements(stream.locate(positions))
            buffered_bytes.append(pa.total_allocated_bytes() - initial_bytes)
            del gather_plan
    # Slices have equal element counts, so their sizes vary with the rows' lengths.
    assert BLOCK_BYTES / 2 < max(buffered_bytes) < 1.25 * reserve_blocks * BLOCK_BYTES
