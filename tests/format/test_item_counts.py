"""The counts of each block, from the `counts`, `lengths` and `statistics` manifests."""

import numpy as np
import pyarrow as pa
import pytest

from shardmill.format import manifest
from shardmill.format.manifest import list_manifest_paths
from shardmill.format.version import Version
from shardmill.loaders.sources.chunks import ChunkSource
from tests.support.datasets import publish_tables

COLUMNS = {"a.b": [[1] * (index % 7) or None for index in range(60)], "a": [[0.5]] * 60, "text": ["x"] * 60}


@pytest.fixture
def dataset_version(tmp_path, monkeypatch):
    """Two large segments, of which only the first has the column "a.b", and then a small one."""
    monkeypatch.setattr(manifest, "_MIN_BLOCKS_FOR_OPTIONAL_MANIFESTS", 5)
    publish_tables(tmp_path, {"text": ["x"] * 60}, COLUMNS, block_bytes=200)
    publish_tables(tmp_path, {"a": [[0.5, 1.5]] * 60}, block_bytes=200)
    return Version.open(publish_tables(tmp_path, COLUMNS))


def assert_item_counts_match_the_blocks(dataset_version):
    for name in ("a.b", "a"):
        expected = [len(block[name].flatten()) for block in dataset_version.scan([name])]
        assert dataset_version.read_item_counts(name).tolist() == expected


def test_large_segments_need_no_statistics_for_item_counts(tmp_path, dataset_version):
    segments = dataset_version.root.segments
    assert ["lengths" in segment.optional_checksums for segment in segments] == [True, True, False]
    listed_paths = {tmp_path / path for segment in segments for path in list_manifest_paths(segment)}
    assert listed_paths == set(tmp_path.glob("manifests/*"))  # So garbage collection keeps them.
    for segment in segments[:2]:
        (tmp_path / f"manifests/{segment.id}.statistics.parquet").unlink()
    assert_item_counts_match_the_blocks(dataset_version)


@pytest.mark.parametrize("is_missing", [True, False])
def test_statistics_replace_missing_or_substituted_lengths(tmp_path, dataset_version, is_missing):
    first_path, second_path = tmp_path.glob("manifests/*.lengths.parquet")
    if is_missing:
        first_path.unlink()
    else:
        first_path.write_bytes(second_path.read_bytes())
    assert_item_counts_match_the_blocks(dataset_version)


def test_row_counts_take_two_bytes_until_a_block_has_more_rows(tmp_path):
    publish_tables(tmp_path, {"id": pa.array(np.zeros(2**15 - 1, np.int8))})
    assert Version.open(tmp_path).index.block_row_counts.dtype == np.int16
    publish_tables(tmp_path, {"id": pa.array(np.zeros(2**15, np.int8))})
    assert Version.open(tmp_path).index.block_row_counts.tolist() == [2**15 - 1, 2**15]


@pytest.mark.parametrize("block_count", [512, 600])
def test_first_rows_are_the_prefix_sums_of_the_row_counts(tmp_path, block_count):
    dataset_version = Version.open(publish_tables(tmp_path, {"id": [1]}))
    row_counts = np.random.default_rng(0).integers(0, 2**15, block_count, np.int16)
    dataset_version.index.block_row_counts = row_counts
    first_rows = list(map(ChunkSource(dataset_version).get_first_row, range(block_count)))
    assert first_rows == [0, *row_counts.cumsum()[:-1]]
