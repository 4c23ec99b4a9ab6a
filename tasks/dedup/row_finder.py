"""Find the stored rows that have certain values in a column."""

from collections.abc import Iterable, Sequence

import numpy as np

from shardmill.format.block import compute_checksum
from shardmill.format.chunk import CHUNK_BYTES
from shardmill.offsets import group_by_size
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry, sum_chunk_nbytes
from shardmill.table.hash_files import HASH_ENTRY_DTYPE, HashEntries
from shardmill.table.segments import ShardGroup, get_group_chunks
from shardmill.tasks.dedup.keys import hash_chunk, mask_members
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.rewrite.masks import RowMasks, mark_rows

_MAX_CHUNKS_PER_TASK = 256


class RowFinder:
    """Searches chunks on the workers. It caches the matches, so that a retry reads only new chunks.

    Args:
        store: The dataset's store.
        executor: Runs the searches.
    """

    def __init__(self, store: Store, executor: Executor) -> None:
        self._store = store
        self._executor = executor
        self._matches_by_query: dict[tuple[str, int], dict[str, HashEntries]] = {}

    def mark_matches(
        self, groups: Iterable[ShardGroup], column: str, value_hashes: HashEntries, masks: RowMasks
    ) -> HashEntries:
        """Mark the rows whose value has one of the given hashes.

        Args:
            groups: The shard groups to search.
            column: The dotted name of a column or field.
            value_hashes: Sorted entries.
            masks: The masks to update in place.

        Returns:
            An entry for each matching row.
        """
        chunks = [chunk for group in groups for chunk in get_group_chunks(group)]
        matches = self._matches_by_query.setdefault((column, compute_checksum(value_hashes.tobytes())), {})
        new_chunks = [chunk for chunk in chunks if chunk.id not in matches]
        ranges = group_by_size((chunk.size for chunk in new_chunks), 2 * CHUNK_BYTES, _MAX_CHUNKS_PER_TASK)
        tasks = [new_chunks[indices.start : indices.stop] for indices in ranges]
        for task_chunks, task_matches in self._executor.map_unordered(
            _search_chunks, tasks, self._store, column, value_hashes, work_nbytes=sum_chunk_nbytes(new_chunks)
        ):
            matches.update(zip((chunk.id for chunk in task_chunks), task_matches, strict=True))
        for chunk in chunks:
            mark_rows(masks, chunk, matches[chunk.id]["row"])
        return np.concatenate([np.empty(0, HASH_ENTRY_DTYPE), *(matches[chunk.id] for chunk in chunks)])


def _search_chunks(
    chunks: Sequence[ChunkEntry], store: Store, column: str, value_hashes: HashEntries
) -> list[HashEntries]:
    chunk_entries = (hash_chunk(store, chunk, column) for chunk in chunks)
    return [entries[mask_members(entries, value_hashes)] for entries in chunk_entries]
