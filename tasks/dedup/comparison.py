"""Compare the hashes of all files on the workers, in a number of requests that is linear in the rows.

Every task reads its range of every file. So the number of tasks follows the workers, and not the rows, and a
task whose range exceeds its memory partitions the range on its local disk.

A *tie* is an entry that shares the high half of its hash with another. A task compares one partition's worth
of ties itself. It stores any others in *tie files* for further tasks, so that no result grows with the rows.
"""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import NotFoundError, StorageError
from shardmill.format.block import compute_checksum
from shardmill.format.manifest import create_corruption_error
from shardmill.storage.store import Store
from shardmill.table.hash_files import ALL_HASHES, get_hash_file_name, split_hash_range
from shardmill.tasks.dedup.candidates import CandidateReader
from shardmill.tasks.dedup.hash_file_table import (
    ABSENT,
    FILE_ENTRY_DTYPE,
    FileEntries,
    HashFileTable,
    Integers,
)
from shardmill.tasks.dedup.keys import compare_hashes, find_ties, sort_entries
from shardmill.tasks.executors.executor import Executor

MAX_DUPLICATE_EXAMPLES = 3
ROW_COST_BYTES = 100
"""Hashing or comparing a row takes as long as reading this many bytes."""

_STREAMING_FACTOR = 16
"""A task streams this many times as many hashes as it can hold."""
_MAX_RANGE_COUNT = 256
"""With more ranges, a task would read less of a full file than its header."""


@dataclass(frozen=True)
class RangeDuplicates:
    """The duplicates in one range of hashes.

    Attributes:
        value_count: The number of values that occur more than once.
        examples: For the few that occur earliest, the first positions.
        duplicate_files: The file index of each row of a new file whose value an earlier row has.
        duplicate_rows: The index of each such row in its file.
        demoted: The entries of old rows that were first with their value, and are duplicates now.
        demoted_positions: Their positions in the next version.
        promoted_positions: The rows that were dropped as duplicates, and are first with their value now.
    """

    value_count: int
    examples: list[list[int]]
    duplicate_files: NDArray[np.uint32]
    duplicate_rows: NDArray[np.uint32]
    demoted: FileEntries
    demoted_positions: Integers
    promoted_positions: Integers


@dataclass(frozen=True)
class _TieFile:
    """A temporary array of `FILE_ENTRY_DTYPE`. It is named like a hash file, so gc deletes an orphan."""

    path: str
    checksum: int

    def __str__(self) -> str:
        return self.path


def compare_hash_files(
    store: Store, files: HashFileTable, executor: Executor, partition_size: int
) -> Iterator[RangeDuplicates]:
    """Find the duplicates that involve a changed file.

    Args:
        store: The dataset's store.
        files: All hash files of the base version and the next version.
        executor: Runs the tasks.
        partition_size: The approximate number of entries that a task holds in memory.

    Yields:
        The duplicates of disjoint ranges of hashes, in any order.

    Raises:
        CorruptionError: If a hash file is missing or corrupt.
        StorageError: If a worker's temporary directory is full.
    """
    changed_count = files.changed_row_count
    if not changed_count:
        return
    streamed_count = int(files.file_row_counts.sum()) // _STREAMING_FACTOR
    nbytes = ROW_COST_BYTES * (changed_count + streamed_count)
    partition_count = max(-(-changed_count // partition_size), streamed_count // partition_size)
    range_count = min(partition_count, executor.get_parallelism(nbytes), _MAX_RANGE_COUNT)
    hash_ranges = split_hash_range(ALL_HASHES, range_count)
    tie_files: list[_TieFile] = []
    try:
        for _, (duplicates, range_tie_files) in executor.map_unordered(
            _compare_hash_range, hash_ranges, store, files, partition_size, work_nbytes=nbytes
        ):
            tie_files += range_tie_files
            yield duplicates
        for _, duplicates in executor.map_unordered(
            _compare_tie_file, tie_files, store, files, work_nbytes=nbytes
        ):
            yield duplicates
    finally:
        with suppress(StorageError):  # No version references them, so gc deletes the leftover files.
            store.delete(tie_file.path for tie_file in tie_files)


def _compare_hash_range(
    hash_range: range, store: Store, files: HashFileTable, partition_size: int
) -> tuple[RangeDuplicates, list[_TieFile]]:
    tie_files = []
    ties = np.empty(0, FILE_ENTRY_DTYPE)
    for candidates in CandidateReader(store, files, hash_range, partition_size).iter_partitions():
        new_ties = _select_changed_ties(sort_entries(candidates), files)
        if len(ties) and len(ties) + len(new_ties) > partition_size:
            tie_files.append(_write_tie_file(store, ties))
            ties = new_ties
        else:
            ties = np.concatenate([ties, new_ties])
    return _compare_ties(ties, files), tie_files


def _select_changed_ties(sorted_entries: FileEntries, files: HashFileTable) -> FileEntries:
    """Ties among unchanged files are candidates only as false positives of a Bloom filter."""
    ties = sorted_entries[find_ties(sorted_entries)]
    has_changed = files.has_changed[ties["file_index"]]
    if has_changed.all():
        return ties
    return ties[np.isin(ties["high"], ties["high"][has_changed])]


def _write_tie_file(store: Store, ties: FileEntries) -> _TieFile:
    path = get_hash_file_name(uuid.uuid4().hex)
    data = pa.py_buffer(ties.view(np.uint8))
    store.write(path, [data])
    return _TieFile(path, compute_checksum(data))


def _compare_tie_file(tie_file: _TieFile, store: Store, files: HashFileTable) -> RangeDuplicates:
    try:
        data = store.read(tie_file.path)
    except NotFoundError:
        raise create_corruption_error(store, tie_file.path, "is missing") from None
    if compute_checksum(data) != tie_file.checksum:
        raise create_corruption_error(store, tie_file.path)
    return _compare_ties(np.frombuffer(data, FILE_ENTRY_DTYPE), files)


def _compare_ties(ties: FileEntries, files: HashFileTable) -> RangeDuplicates:
    old_positions, new_positions = files.find_positions(ties)
    order = np.lexsort((new_positions, ties["low"], ties["high"]))
    ties = ties.take(order)
    old_positions = old_positions[order]
    new_positions = new_positions[order]

    is_first = np.ones(len(ties), bool)
    is_first[1:] = ~compare_hashes(ties[1:], ties[:-1])
    first_indices = np.flatnonzero(is_first)
    value_indices = is_first.cumsum() - 1
    was_first = old_positions == np.minimum.reduceat(old_positions, first_indices)[value_indices]
    is_new = files.is_new[ties["file_index"]]
    is_present = new_positions != ABSENT
    is_old = is_present & ~is_new
    is_duplicate = is_present & ~is_first
    is_demoted = is_old & was_first & is_duplicate

    repeated_values = np.unique(value_indices[is_duplicate])
    earliest_values = repeated_values[new_positions[first_indices[repeated_values]].argsort()]
    examples = [
        new_positions[(value_indices == value_index) & is_present][:MAX_DUPLICATE_EXAMPLES].tolist()
        for value_index in earliest_values[:MAX_DUPLICATE_EXAMPLES]
    ]
    return RangeDuplicates(
        value_count=len(repeated_values),
        examples=examples,
        duplicate_files=ties["file_index"][is_duplicate & is_new],
        duplicate_rows=ties["row"][is_duplicate & is_new],
        demoted=ties[is_demoted],
        demoted_positions=new_positions[is_demoted],
        promoted_positions=new_positions[is_old & ~was_first & is_first],
    )
