"""Which blocks random access keeps."""

import pytest

from shardmill.loaders import StreamingDataset
from shardmill.loaders.shuffle_buffer import random_access
from shardmill.loaders.sources.chunks import ChunkSource
from tests.support.datasets import publish_tables

BLOCK_COUNT = 8


@pytest.mark.parametrize(
    ("compression", "max_mapped_blocks", "expected_reads"),
    [("none", 100, 1), ("none", 4, 2), ("zstd", 100, 2)],
)
def test_mapped_blocks_are_verified_once_even_beyond_the_buffer_size(
    tmp_path, monkeypatch, compression, max_mapped_blocks, expected_reads
):
    """Each row is a block, and the buffer would hold two of them in memory."""
    rows = [bytes([index]) * 1_000_000 for index in range(BLOCK_COUNT)]
    dataset = StreamingDataset(
        publish_tables(tmp_path, {"data": rows}, compression=compression), shuffle_buffer="2.5MB"
    )
    read_indices, read_blocks = [], ChunkSource.read_blocks

    def record_reads(source, block_indices, *arguments):
        read_indices.extend(block_indices)
        return read_blocks(source, block_indices, *arguments)

    monkeypatch.setattr(ChunkSource, "read_blocks", record_reads)
    monkeypatch.setattr(random_access, "_MAX_MAPPED_BLOCKS", max_mapped_blocks)
    assert [dataset[index % BLOCK_COUNT]["data"] for index in range(2 * BLOCK_COUNT)] == rows * 2
    assert len(read_indices) == expected_reads * BLOCK_COUNT
