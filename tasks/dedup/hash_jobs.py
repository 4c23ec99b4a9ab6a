"""The job in which a worker hashes the unique column of some chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.table.hash_files import write_hashes
from shardmill.tasks.dedup.hash_file_table import Integers
from shardmill.tasks.dedup.keys import compare_hashes, find_ties, hash_chunk, sort_entries
from shardmill.tasks.rewrite.masks import PackedMask, pack_mask


@dataclass(frozen=True)
class HashJob:
    """Consecutive chunks whose hashes go into one file.

    Attributes:
        chunks: The chunks, in row order.
        shard_starts: The row indices at which a shard starts, relative to the first chunk.
    """

    chunks: Sequence[ChunkEntry]
    shard_starts: Integers

    def __str__(self) -> str:
        return f"the chunks of {self.chunks[0].source}"


def write_hash_file(job: HashJob, store: Store, column: str) -> tuple[str, PackedMask | None]:
    """Hash the values of some chunks, and store the hashes.

    The third and later occurrences of a value within one shard are omitted. They are never kept, and a very
    frequent value would make one range of hashes unbounded.

    Args:
        job: The chunks.
        store: The dataset's store.
        column: The dotted name of the unique column.

    Returns:
        The file's id, and a mask of the omitted rows, or None if there are none.
    """
    parts = []
    row_count = 0
    for chunk in job.chunks:
        chunk_entries = hash_chunk(store, chunk, column)
        chunk_entries["row"] += row_count
        parts.append(chunk_entries)
        row_count += chunk.row_count
    entries = sort_entries(np.concatenate(parts))
    tie_indices = find_ties(entries)
    sort_keys = [entries[name][tie_indices] for name in ("row", "low", "high")]
    tie_indices = tie_indices[np.lexsort(sort_keys)]
    tied_entries = entries[tie_indices]
    shard_indices = job.shard_starts.searchsorted(tied_entries["row"], side="right")
    is_third = compare_hashes(tied_entries[2:], tied_entries[:-2]) & (shard_indices[2:] == shard_indices[:-2])
    file_id = write_hashes(store, np.delete(entries, tie_indices[2:][is_third]))
    if not is_third.any():
        return file_id, None
    is_omitted = np.zeros(row_count, bool)
    is_omitted[tied_entries["row"][2:][is_third]] = True
    return file_id, pack_mask(is_omitted)
