"""Compact references to the manifest rows of chunks.

A chunk's row lists its blocks and their statistics, in tens of kilobytes. Writers plan with a `ChunkEntry` of
about 300 bytes instead, and read the rows only to write manifests and to send jobs to workers.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import pyarrow as pa

from shardmill.format.fetch import ChunkRow
from shardmill.format.manifest import CHUNK_TABLE_SCHEMA
from shardmill.offsets import compute_prefix_sums, group_by_size

_COLUMNS_WITHOUT_STATISTICS = [name for name in CHUNK_TABLE_SCHEMA.names if name != "statistics"]
_MAX_TABLE_BLOCKS = 16_384
_MAX_TABLE_CHUNKS = 1024


class ChunkRowStorage(Protocol):
    """Indexed rows of `CHUNK_TABLE_SCHEMA`: a `pyarrow.RecordBatch`, or a `ChunkSpool`."""

    def slice(self, offset: int, length: int) -> pa.RecordBatch:
        """Return consecutive rows.

        Args:
            offset: The index of the first row.
            length: The number of rows, which is at least 1.
        """


@dataclass(frozen=True, slots=True)
class ChunkEntry:
    """A summary of one chunk. Pickling it copies its own row without the statistics, and no other row.

    Attributes:
        id: The chunk's id.
        source: The URL of the shard that it was recorded under, for messages.
        columns: Its `StoredColumns`, as JSON.
        row_count: The number of its rows.
        size: The size of its file in bytes.
        has_outline: Whether it has an outline file.
        block_count: The number of its blocks.
        nbytes: The total size of those in memory.
        storage: Holds its manifest row.
        row_index: The index of that row in `storage`.
    """

    id: str
    source: str
    columns: str
    row_count: int
    size: int
    has_outline: bool
    block_count: int
    nbytes: int
    storage: ChunkRowStorage = field(repr=False, compare=False)
    row_index: int = field(repr=False, compare=False)

    def read_row(self) -> ChunkRow:
        """Return the manifest row without its statistics, with which the chunk can be read."""
        [row] = self._read_batch().to_pylist()
        return dict(row)

    def __reduce__(self) -> tuple[Any, ...]:
        summary = [getattr(self, attribute.name) for attribute in fields(self) if attribute.compare]
        # A slice would be pickled with the complete buffers.
        return ChunkEntry, (*summary, pa.concat_batches([self._read_batch()]), 0)

    def _read_batch(self) -> pa.RecordBatch:
        return self.storage.slice(self.row_index, 1).select(_COLUMNS_WITHOUT_STATISTICS)


def list_chunk_entries(chunks: pa.Table) -> list[ChunkEntry]:
    """Summarize manifest rows that stay in memory.

    Args:
        chunks: Rows of `CHUNK_TABLE_SCHEMA`.

    Returns:
        An entry for each row.
    """
    return [entry for batch in chunks.to_batches() for entry in create_entries(batch, batch, 0)]


def create_entries(batch: pa.RecordBatch, storage: ChunkRowStorage, first_index: int) -> Iterator[ChunkEntry]:
    """Summarize manifest rows.

    Args:
        batch: Rows of `CHUNK_TABLE_SCHEMA`.
        storage: Holds the same rows.
        first_index: The index of the first one in `storage`.

    Yields:
        An entry for each row.
    """
    blocks = batch["blocks"]
    block_counts = blocks.value_lengths().to_numpy()
    block_offsets = compute_prefix_sums(block_counts)
    byte_offsets = compute_prefix_sums(blocks.flatten().field("weight").to_numpy())[block_offsets]
    summaries: Iterable[tuple[str, str, str, int, int, bool, int, int]] = zip(
        batch["id"].to_pylist(),
        map(sys.intern, batch["source"].to_pylist()),
        map(sys.intern, batch["columns"].to_pylist()),
        batch["rows"].to_pylist(),
        batch["size"].to_pylist(),
        map(bool, batch["outline_size"].to_pylist()),
        block_counts.tolist(),
        (byte_offsets[1:] - byte_offsets[:-1]).tolist(),
        strict=True,
    )
    for row_index, summary in enumerate(summaries, first_index):
        yield ChunkEntry(*summary, storage, row_index)


def iter_chunk_tables(entries: Sequence[ChunkEntry]) -> Iterator[pa.Table]:
    """Read manifest rows in bounded memory.

    Args:
        entries: The chunks.

    Yields:
        Consecutive tables of `CHUNK_TABLE_SCHEMA`, each with contiguous columns.
    """
    block_counts = (entry.block_count for entry in entries)
    for indices in group_by_size(block_counts, _MAX_TABLE_BLOCKS, _MAX_TABLE_CHUNKS):
        batches = list(_iter_slices(entries[indices.start : indices.stop]))
        yield pa.Table.from_batches(batches).combine_chunks()


def read_chunk_table(entries: Sequence[ChunkEntry]) -> pa.Table:
    """Read manifest rows.

    Args:
        entries: The chunks.

    Returns:
        A table of `CHUNK_TABLE_SCHEMA`, with contiguous columns.
    """
    tables = list(iter_chunk_tables(entries))
    return pa.concat_tables(tables or [CHUNK_TABLE_SCHEMA.empty_table()]).combine_chunks()


def sum_chunk_nbytes(entries: Iterable[ChunkEntry]) -> int:
    """Return the total size of some chunks in memory, in bytes.

    Args:
        entries: The chunks.
    """
    return sum(entry.nbytes for entry in entries)


def _iter_slices(entries: Sequence[ChunkEntry]) -> Iterator[pa.RecordBatch]:
    """Read entries whose rows are adjacent in one call."""
    first, length = entries[0], 0
    for entry in entries:
        if entry.storage is not first.storage or entry.row_index != first.row_index + length:
            yield first.storage.slice(first.row_index, length)
            first, length = entry, 0
        length += 1
    yield first.storage.slice(first.row_index, length)
