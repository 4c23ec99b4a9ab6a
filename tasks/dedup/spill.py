"""Partition more hash entries than fit in memory, through a temporary file on the worker's disk."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from shardmill.offsets import group_by_size
from shardmill.storage.backends.local import read_buffer
from shardmill.storage.retry import run_with_retries
from shardmill.table.hash_files import split_hash_range
from shardmill.tasks.dedup.hash_file_table import FILE_ENTRY_DTYPE, FileEntries
from shardmill.tasks.dedup.keys import sort_entries

_BUCKETS_PER_PARTITION = 4
"""A partition consists of whole buckets, so it can exceed its target size by one of them."""


def partition_entries(
    parts: Iterable[FileEntries], hash_range: range, total_count: int, partition_size: int
) -> Iterator[FileEntries]:
    """Group entries by hash, with about `partition_size` of them in memory.

    The file has no name, so it is removed even if the process is killed.

    Args:
        parts: The entries, in any order. They are consumed before the first partition is yielded.
        hash_range: A range that contains the `high` of every entry.
        total_count: An estimate of the number of entries, which should not be too low.
        partition_size: The target number of entries in a partition.

    Yields:
        The entries of consecutive subranges of `hash_range`, unsorted.

    Raises:
        StorageError: If the temporary directory is full, or cannot be written.
    """
    bucket_count = _BUCKETS_PER_PARTITION * total_count // partition_size + 1
    bucket_starts = np.array([part.start for part in split_hash_range(hash_range, bucket_count)], np.uint64)
    directory = tempfile.gettempdir()
    with run_with_retries(tempfile.TemporaryFile, "write to", directory) as file:
        batch_offsets = []  # For each batch, the offset in the file of each bucket and of the end.
        bucket_sizes = np.zeros(bucket_count, np.int64)
        written_count = 0
        for batch in _iter_sorted_batches(parts, partition_size):
            run_with_retries(
                partial(_write_entries, file.fileno(), written_count, batch), "write to", directory
            )
            offsets = written_count + np.append(batch["high"].searchsorted(bucket_starts), len(batch))
            batch_offsets.append(offsets)
            bucket_sizes += np.diff(offsets)
            written_count += len(batch)
        for buckets in group_by_size(bucket_sizes.tolist(), partition_size):
            extents = [(int(offsets[buckets.start]), int(offsets[buckets.stop])) for offsets in batch_offsets]
            yield run_with_retries(partial(_read_entries, file.fileno(), extents), "read from", directory)


def _iter_sorted_batches(parts: Iterable[FileEntries], batch_size: int) -> Iterator[FileEntries]:
    buffered_parts = []
    buffered_count = 0
    for part in parts:
        buffered_parts.append(part)
        buffered_count += len(part)
        if buffered_count >= batch_size:
            yield sort_entries(np.concatenate(buffered_parts))
            buffered_parts.clear()
            buffered_count = 0
    if buffered_count:
        yield sort_entries(np.concatenate(buffered_parts))


def _write_entries(descriptor: int, entry_offset: int, entries: FileEntries) -> None:
    data = entries.view(np.uint8).data
    written_nbytes = 0
    while written_nbytes < len(data):
        offset = entry_offset * FILE_ENTRY_DTYPE.itemsize + written_nbytes
        written_nbytes += os.pwrite(descriptor, data[written_nbytes:], offset)


def _read_entries(descriptor: int, extents: Iterable[tuple[int, int]]) -> FileEntries:
    """Concatenate the entries from each start offset to its stop offset."""
    itemsize = FILE_ENTRY_DTYPE.itemsize
    buffers = [
        read_buffer(descriptor, start * itemsize, (stop - start) * itemsize) for start, stop in extents
    ]
    return np.frombuffer(b"".join(buffers), FILE_ENTRY_DTYPE)
