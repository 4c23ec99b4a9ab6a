"""Read the entries of one range of hashes that may be duplicates, in bounded memory.

A *candidate* is an entry of a changed file, or an entry of another file that may equal one. Each file is read
once, however many candidates there are.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardmill.offsets import group_by_size
from shardmill.storage.store import Store
from shardmill.table.hash_files import ALL_HASHES, HashEntries, read_hashes
from shardmill.tasks.dedup.hash_file_table import FILE_ENTRY_DTYPE, FileEntries, HashFileTable, Integers
from shardmill.tasks.dedup.spill import partition_entries
from shardmill.tasks.rewrite.masks import get_bits, set_bits
from shardmill.threads import map_concurrently

_READ_THREAD_COUNT = 4
_BLOOM_FILTER_BYTES_PER_ENTRY = 16
"""For each entry that fits in memory. The filter passes 1/128 of the other entries for each partition."""

type _EntryFilter = Callable[[HashEntries], HashEntries]


@dataclass(frozen=True)
class CandidateReader:
    """Reads the candidates of one range.

    Attributes:
        store: The dataset's store.
        files: All hash files of the base version and the next version.
        hash_range: The range of the hashes' high halves.
        partition_size: The approximate number of entries to hold in memory.
    """

    store: Store
    files: HashFileTable
    hash_range: range
    partition_size: int

    def iter_partitions(self) -> Iterator[FileEntries]:
        """Read the candidates. The local disk is used only if they exceed `partition_size`.

        Yields:
            The candidates of consecutive subranges of `hash_range`, unsorted.

        Raises:
            CorruptionError: If a hash file is missing or corrupt.
            StorageError: If the temporary directory is full.
        """
        if self._estimate_entry_count(self.files.changed_row_count) <= self.partition_size:
            yield self._read_all_candidates()
            return
        total_count = self._estimate_entry_count(int(self.files.file_row_counts.sum()))
        yield from partition_entries(
            self._stream_candidates(), self.hash_range, total_count, self.partition_size
        )

    def _read_all_candidates(self) -> FileEntries:
        changed_parts = self._read_files(np.flatnonzero(self.files.has_changed))
        changed_entries = np.concatenate([np.empty(0, FILE_ENTRY_DTYPE), *changed_parts])
        if self.files.has_changed.all():
            return changed_entries
        select_entries = partial(_select_by_high, highs=np.unique(changed_entries["high"]))
        other_parts = self._read_files(np.flatnonzero(~self.files.has_changed), select_entries)
        return np.concatenate([changed_entries, *other_parts])

    def _stream_candidates(self) -> Iterator[FileEntries]:
        """The changed entries are not kept, so a Bloom filter of them selects those of the other files."""
        if self.files.has_changed.all():
            yield from self._stream_files(np.flatnonzero(self.files.has_changed))
            return
        bloom_filter = np.zeros(_BLOOM_FILTER_BYTES_PER_ENTRY * self.partition_size, np.uint8)
        bit_count = 8 * len(bloom_filter)
        for entries in self._stream_files(np.flatnonzero(self.files.has_changed)):
            set_bits(bloom_filter, entries["high"] % bit_count)
            yield entries
        yield from self._stream_files(
            np.flatnonzero(~self.files.has_changed),
            lambda entries: entries[get_bits(bloom_filter, entries["high"] % bit_count)],
        )

    def _stream_files(
        self, file_indices: Integers, select_entries: _EntryFilter | None = None
    ) -> Iterator[FileEntries]:
        """Limit how far the reading threads run ahead of the consumer."""
        entry_counts = map(self._estimate_entry_count, self.files.file_row_counts[file_indices].tolist())
        for group in group_by_size(entry_counts, self.partition_size):
            yield from self._read_files(file_indices[group.start : group.stop], select_entries)

    def _read_files(
        self, file_indices: Integers, select_entries: _EntryFilter | None = None
    ) -> Iterator[FileEntries]:
        def read_file(file_index: int) -> FileEntries:
            entries = read_hashes(self.store, self.files.file_ids[file_index], self.hash_range)
            if select_entries:
                entries = select_entries(entries)
            file_entries = np.empty(len(entries), FILE_ENTRY_DTYPE)
            for name in ("high", "low", "row"):
                file_entries[name] = entries[name]
            file_entries["file_index"] = file_index
            is_referenced = self.files.mask_referenced(file_entries)
            return file_entries if is_referenced.all() else file_entries[is_referenced]

        return map_concurrently(read_file, file_indices.tolist(), _READ_THREAD_COUNT)

    def _estimate_entry_count(self, row_count: int) -> int:
        """Return how many of `row_count` uniformly distributed hashes lie in `hash_range`."""
        return row_count * (self.hash_range.stop - self.hash_range.start) // ALL_HASHES.stop


def _select_by_high(sorted_entries: HashEntries, highs: NDArray[np.uint64]) -> HashEntries:
    """Return the entries whose high half is in the sorted `highs`. The shorter array is searched for."""
    entry_highs = np.ascontiguousarray(sorted_entries["high"])
    if len(entry_highs) < len(highs):
        return np.asarray(
            sorted_entries[highs.take(highs.searchsorted(entry_highs), mode="clip") == entry_highs]
        )
    starts = entry_highs.searchsorted(highs)
    starts = starts[entry_highs.take(starts, mode="clip") == highs]
    counts = entry_highs.searchsorted(entry_highs[starts], side="right") - starts
    indices = (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
    return np.asarray(sorted_entries[indices])
