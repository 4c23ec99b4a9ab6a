"""Find the rows of a pending version that repeat a value of the unique column, in bounded memory.

Each shard's values are hashed once, into hash files that its record references. A row's *position* is its
index among the hashed rows of all shards. The row with the lowest position keeps a value, so the hashes alone
determine which row kept it in the base version, and which row keeps it in the next.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.format.display import format_cell
from shardmill.offsets import compute_prefix_sums, find_interval, group_by_size
from shardmill.table.chunk_entries import ChunkEntry, sum_chunk_nbytes
from shardmill.table.hash_files import HashEntries
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import HashRange
from shardmill.table.segments import get_group_chunks
from shardmill.tasks.dedup.comparison import MAX_DUPLICATE_EXAMPLES, ROW_COST_BYTES, compare_hash_files
from shardmill.tasks.dedup.hash_file_table import HashFileTable, HashRanges, Integers
from shardmill.tasks.dedup.hash_jobs import HashJob, write_hash_file
from shardmill.tasks.dedup.keys import read_column, sort_entries
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.rewrite.masks import PackedMask, RowMasks, mark_rows, set_bits

HASHES_PER_TASK = 2**21
"""The approximate number of hashes that a task holds in memory."""
_MAX_CHUNKS_PER_TASK = 256


class DuplicateError(ShardmillError):
    """The unique column contains a value more than once."""


@dataclass
class Duplicates:
    """The duplicates in a pending version.

    Attributes:
        value_count: The number of values that occur more than once.
        examples: For the few that occur earliest, the first positions, ascending.
        masks: The duplicates among the rows that this run has hashed.
        demoted_hashes: By shard key, the sorted hashes of stored rows whose value an earlier shard has now.
        promoted_counts: By shard key, the number of dropped duplicates that are first with their value now.
    """

    value_count: int = 0
    examples: list[list[int]] = field(default_factory=list)
    masks: RowMasks = field(default_factory=dict)
    demoted_hashes: dict[str, HashEntries] = field(default_factory=dict)
    promoted_counts: Counter[str] = field(default_factory=Counter)


class DuplicateFinder:
    """Hashes the shards of a pending version, and compares the hashes on the workers.

    Args:
        pending: The version. Its records are updated to reference the new hash files.
        column: The dotted name of the unique column.
        executor: Runs the jobs.
    """

    def __init__(self, pending: PendingVersion, column: str, executor: Executor) -> None:
        self._pending = pending
        self._column = column
        self._executor = executor
        self._new_files: dict[str, tuple[HashJob, PackedMask | None]] = {}
        """By file id, the job that wrote it and the rows that it omits."""

    def hash_shards(self, shard_keys: Collection[str]) -> None:
        """Hash the stored rows of some shards, replacing any hashes that they had.

        Args:
            shard_keys: The shards.
        """
        groups = self._pending.read_shard_groups(shard_keys)
        chunks = [chunk for group in groups for chunk in get_group_chunks(group)]
        records = {shard_key: shard.record for group in groups for shard_key, shard in group.items()}
        shard_offsets = compute_prefix_sums([record.row_count for record in records.values()])
        nbytes = sum_chunk_nbytes(chunks) + ROW_COST_BYTES * int(shard_offsets[-1])
        jobs, job_offsets = self._create_hash_jobs(chunks, shard_offsets, nbytes)
        outputs = self._executor.map_unordered(
            write_hash_file, jobs, self._pending.store, self._column, work_nbytes=nbytes
        )
        outputs_by_job = {id(job): output for job, output in outputs}
        file_ids = []
        for job in jobs:
            file_id, omitted_rows = outputs_by_job[id(job)]
            self._new_files[file_id] = job, omitted_rows
            file_ids.append(file_id)
        for shard_key, (start, stop) in zip(records, pairwise(shard_offsets.tolist()), strict=True):
            if shard_key in shard_keys:
                ranges = tuple(_iter_hash_ranges(file_ids, job_offsets, start, stop))
                record = msgspec.structs.replace(
                    records[shard_key], hashed_column=self._column, hash_ranges=ranges
                )
                self._pending.update_record(shard_key, record)

    def find_duplicates(self, old_ranges: HashRanges) -> Duplicates:
        """Compare the hashes of all shards.

        Args:
            old_ranges: The hashes of the base version, which determine the demoted and promoted rows.

        Returns:
            The duplicates that involve added or removed rows.
        """
        new_ranges = {shard_key: record.hash_ranges for shard_key, record in self._pending.records.items()}
        shard_keys = list(new_ranges)
        offsets = compute_prefix_sums(
            [sum(part.row_count for part in parts) for parts in new_ranges.values()]
        )
        duplicates = Duplicates()
        demoted_parts = defaultdict[str, list[HashEntries]](list)
        files = HashFileTable.from_ranges(old_ranges, new_ranges, self._new_files)
        # One mask covers all new files, so that a result is applied in one call however many it refers to.
        mask_offsets, is_duplicate = self._create_mask()
        file_offsets = np.array([mask_offsets.get(file_id, 0) for file_id in files.file_ids], np.int64)
        for result in compare_hash_files(self._pending.store, files, self._executor, HASHES_PER_TASK):
            duplicates.value_count += result.value_count
            duplicates.examples = sorted(duplicates.examples + result.examples)[:MAX_DUPLICATE_EXAMPLES]
            set_bits(is_duplicate, 8 * file_offsets[result.duplicate_files] + result.duplicate_rows)
            demoted_shards = offsets.searchsorted(result.demoted_positions, side="right") - 1
            for shard_index in np.unique(demoted_shards):
                entries = result.demoted[demoted_shards == shard_index]
                demoted_parts[shard_keys[shard_index]].append(entries[["high", "low"]])
            promoted_shards = offsets.searchsorted(result.promoted_positions, side="right") - 1
            for shard_index, row_count in zip(*np.unique(promoted_shards, return_counts=True), strict=True):
                duplicates.promoted_counts[shard_keys[shard_index]] += int(row_count)
        for shard_key, parts in demoted_parts.items():
            duplicates.demoted_hashes[shard_key] = sort_entries(np.concatenate(parts))
        duplicates.masks = self._split_mask_by_chunk(is_duplicate, mask_offsets)
        return duplicates

    def validate_unique(self) -> None:
        """Check that no two rows have the same value. Nulls are ignored.

        Raises:
            DuplicateError: If a value occurs more than once.
        """
        records = self._pending.records
        self.hash_shards({key for key, record in records.items() if record.hashed_column != self._column})
        duplicates = self.find_duplicates({})
        if not duplicates.value_count:
            return
        shard_keys = list(records)
        offsets = compute_prefix_sums([record.row_count for record in records.values()])
        verb = "repeats" if duplicates.value_count == 1 else "repeat"
        lines = [f'"{self._column}" must be unique, but {duplicates.value_count:,} of its values {verb}:']
        for positions in duplicates.examples:
            shard_indices = [find_interval(offsets, position) for position in positions]
            first_index = shard_indices[0]
            value = self._format_value(shard_keys[first_index], positions[0] - int(offsets[first_index]))
            urls = [records[shard_keys[shard_index]].url for shard_index in shard_indices]
            lines.append(f"  {value} is in {' and again in '.join(urls)}")
        lines.append(
            "Nothing is published. Fix those sources, or leave one out with --exclude. To drop later copies, "
            "set keep: first under unique."
        )
        raise DuplicateError("\n".join(lines))

    def _create_hash_jobs(
        self, chunks: Sequence[ChunkEntry], shard_offsets: Integers, nbytes: int
    ) -> tuple[list[HashJob], list[int]]:
        """Return the jobs, and the prefix sums of their row counts."""
        if not chunks:
            return [], [0]
        balanced_row_count = int(shard_offsets[-1]) // (2 * self._executor.get_parallelism(nbytes))
        job_row_count = max(min(balanced_row_count, HASHES_PER_TASK), HASHES_PER_TASK // 8)
        row_counts = [chunk.row_count for chunk in chunks]
        chunk_offsets = compute_prefix_sums(row_counts)
        jobs = []
        job_offsets = [0]
        for indices in group_by_size(row_counts, job_row_count, _MAX_CHUNKS_PER_TASK):
            start = job_offsets[-1]
            stop = int(chunk_offsets[indices.stop])
            first_shard, stop_shard = shard_offsets.searchsorted([start + 1, stop])
            shard_starts = shard_offsets[first_shard:stop_shard] - start
            jobs.append(HashJob(chunks[indices.start : indices.stop], shard_starts))
            job_offsets.append(stop)
        return jobs, job_offsets

    def _create_mask(self) -> tuple[dict[str, int], NDArray[np.uint8]]:
        """Return each new file's byte offset in a packed mask, and the mask with the omitted rows marked."""
        row_counts = [sum(chunk.row_count for chunk in job.chunks) for job, _ in self._new_files.values()]
        *offsets, nbytes = compute_prefix_sums([-(-row_count // 8) for row_count in row_counts]).tolist()
        packed_mask = np.zeros(nbytes, np.uint8)
        for offset, (_, omitted_rows) in zip(offsets, self._new_files.values(), strict=True):
            if omitted_rows:
                packed_mask[offset : offset + len(omitted_rows)] = np.frombuffer(omitted_rows, np.uint8)
        return dict(zip(self._new_files, offsets, strict=True)), packed_mask

    def _split_mask_by_chunk(
        self, packed_mask: NDArray[np.uint8], file_offsets: Mapping[str, int]
    ) -> RowMasks:
        chunk_masks = RowMasks()
        for file_id, (job, _) in self._new_files.items():
            chunk_offsets = compute_prefix_sums([chunk.row_count for chunk in job.chunks])
            mask = np.unpackbits(packed_mask[file_offsets[file_id] :], count=int(chunk_offsets[-1]))
            for chunk, (start, stop) in zip(job.chunks, pairwise(chunk_offsets), strict=True):
                mark_rows(chunk_masks, chunk, np.flatnonzero(mask[start:stop]))
        return chunk_masks

    def _format_value(self, shard_key: str, row_index: int) -> str:
        """Read and format the value of the shard's row `row_index`."""
        [group] = self._pending.read_shard_groups([shard_key])
        preceding_keys = list(group)[: list(group).index(shard_key)]
        row_index += sum(group[key].record.row_count for key in preceding_keys)
        chunks = get_group_chunks(group)
        chunk_offsets = compute_prefix_sums([chunk.row_count for chunk in chunks])
        chunk_index = find_interval(chunk_offsets, row_index)
        values = pa.concat_arrays(read_column(self._pending.store, chunks[chunk_index], self._column))
        return format_cell(values, row_index - int(chunk_offsets[chunk_index]))


def _iter_hash_ranges(file_ids: list[str], offsets: list[int], start: int, stop: int) -> Iterator[HashRange]:
    """Yield the ranges that hold rows `start` to `stop`, where file `i` begins at row `offsets[i]`."""
    file_index = bisect_right(offsets, start) - 1
    while start < stop:
        file_stop = offsets[file_index + 1]
        yield HashRange(file_ids[file_index], start - offsets[file_index], min(stop, file_stop) - start)
        start = file_stop
        file_index += 1
