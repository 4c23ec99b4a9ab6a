"""The chunks and segments of a source, whose ids identify stored counts."""

import numpy as np

from shardmill.loaders.plan.arrays import Indices
from shardmill.loaders.sources.block_source import BlockSource
from shardmill.offsets import compute_prefix_sums


class ChunkLayout:
    """Parquet files are presented as one segment, with a chunk for each row group.

    Args:
        source: The dataset version.

    Attributes:
        chunk_starts: The index of each chunk's first block, followed by the block count.
        segment_ids: The id of each segment.
    """

    def __init__(self, source: BlockSource) -> None:
        self._version, self._commit = source.dataset_version, source.commit
        if self._version is None:
            chunk_counts = [len(source.block_row_counts)]
            self.chunk_starts: Indices = np.arange(chunk_counts[0] + 1)
            self.segment_ids = [source.commit]
        else:
            chunk_counts = [segment.chunk_count for segment in self._version.root.segments]
            self.chunk_starts = self._version.index.chunk_starts
            self.segment_ids = [segment.id for segment in self._version.root.segments]
        self._first_chunks = compute_prefix_sums(chunk_counts)

    def get_segment_chunks(self, segment_index: int) -> range:
        """Return the indices of a segment's chunks.

        Args:
            segment_index: The segment's index in the version.
        """
        return range(*self._first_chunks[segment_index : segment_index + 2])

    def get_blocks(self, chunks: range) -> slice:
        """Return the blocks of some chunks.

        Args:
            chunks: Consecutive chunk indices.
        """
        return slice(int(self.chunk_starts[chunks.start]), int(self.chunk_starts[chunks.stop]))

    def get_chunk_ids(self, chunks: range) -> list[str]:
        """Return the ids of some chunks. An id is never used for other rows.

        Args:
            chunks: Consecutive chunk indices.
        """
        if self._version is None:
            return [f"{self._commit}-{index}" for index in chunks]
        chunk_ids: list[str] = self._version.index.chunks["id"][chunks.start : chunks.stop].to_pylist()
        return chunk_ids
