"""Which rows of which hash files the base version and the next version reference. This performs no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardmill.offsets import compute_prefix_sums
from shardmill.table.hash_files import HASH_ENTRY_DTYPE
from shardmill.table.records import HashRange
from shardmill.tasks.rewrite.masks import Mask

Integers = NDArray[np.int64]
HashRanges = Mapping[str, tuple[HashRange, ...]]
"""The hashes of each shard, by shard key, in row order."""

FILE_ENTRY_DTYPE = np.dtype([*HASH_ENTRY_DTYPE.descr, ("file_index", "<u4")])
FileEntries = NDArray[np.void]
"""Hash entries, each with the index of its file in a `HashFileTable`."""

ABSENT = np.iinfo(np.int64).max
"""The position of a row in a version that does not contain it. It sorts last."""

_ROW_BITS = 32


@dataclass(frozen=True)
class HashFileTable:
    """The hash files of two versions, and the row ranges that the versions reference.

    Attributes:
        file_ids: The id of each file.
        is_new: For each file, whether this run computed it from stored rows, so that none was dropped.
        has_changed: For each file, whether the next version adds or removes some of its rows.
        file_row_counts: The number of referenced rows in each file.
        range_keys: For each range, its file's index followed by its first row, as one integer. Ascending.
        range_row_counts: The length of each range.
        old_positions: The position of each range in the base version, or `ABSENT`.
        new_positions: Its position in the next version, or `ABSENT`.
    """

    file_ids: list[str]
    is_new: Mask
    has_changed: Mask
    file_row_counts: Integers
    range_keys: Integers
    range_row_counts: Integers
    old_positions: Integers
    new_positions: Integers

    @classmethod
    def from_ranges(
        cls, old_ranges: HashRanges, new_ranges: HashRanges, new_file_ids: Collection[str]
    ) -> HashFileTable:
        """Build the table.

        Args:
            old_ranges: The hashes of the base version.
            new_ranges: The hashes of the next version.
            new_file_ids: The files that this run has written.

        Returns:
            The files that either version references.
        """
        old_positions = _compute_positions(old_ranges)
        new_positions = _compute_positions(new_ranges)
        parts = {*old_positions, *new_positions}
        file_ids = sorted({part.file_id for part in parts})
        file_keys = {file_id: index << _ROW_BITS for index, file_id in enumerate(file_ids)}
        ranges = sorted(
            (
                file_keys[part.file_id] + part.first_row,
                part.row_count,
                old_positions.get(part, ABSENT),
                new_positions.get(part, ABSENT),
            )
            for part in parts
        )
        keys, row_counts, old_starts, new_starts = np.array(ranges, np.int64).reshape(-1, 4).T.copy()
        file_indices = keys >> _ROW_BITS
        is_new = np.array([file_id in new_file_ids for file_id in file_ids], bool)
        has_changed = is_new.copy()
        has_changed[file_indices[new_starts == ABSENT]] = True
        file_row_counts = np.zeros(len(file_ids), np.int64)
        np.add.at(file_row_counts, file_indices, row_counts)
        return cls(file_ids, is_new, has_changed, file_row_counts, keys, row_counts, old_starts, new_starts)

    @property
    def changed_row_count(self) -> int:
        """The number of referenced rows in the files that have changed."""
        return int(self.file_row_counts[self.has_changed].sum())

    def mask_referenced(self, entries: FileEntries) -> Mask:
        """Test which entries belong to a version.

        Args:
            entries: Entries of the table's files.

        Returns:
            For each entry, whether one of the ranges contains it.
        """
        range_indices, offsets = self._find_ranges(entries)
        return np.asarray((range_indices >= 0) & (offsets < self.range_row_counts[range_indices]))

    def find_positions(self, entries: FileEntries) -> tuple[Integers, Integers]:
        """Locate rows in both versions.

        Args:
            entries: Referenced entries.

        Returns:
            Their positions in the base version, and in the next version. Either can be `ABSENT`.
        """
        range_indices, offsets = self._find_ranges(entries)
        old_starts = self.old_positions[range_indices]
        new_starts = self.new_positions[range_indices]
        return old_starts + offsets * (old_starts != ABSENT), new_starts + offsets * (new_starts != ABSENT)

    def _find_ranges(self, entries: FileEntries) -> tuple[Integers, Integers]:
        """Return the last range that starts at or before each entry, and the entry's offset from it."""
        keys = (entries["file_index"].astype(np.int64) << _ROW_BITS) + entries["row"]
        range_indices = self.range_keys.searchsorted(keys, side="right") - 1
        return range_indices, keys - self.range_keys[range_indices]


def _compute_positions(ranges: HashRanges) -> dict[HashRange, int]:
    parts = [part for shard_parts in ranges.values() for part in shard_parts]
    offsets = compute_prefix_sums([part.row_count for part in parts]).tolist()
    return dict(zip(parts, offsets[:-1], strict=True))
