"""Deleted values: reading their hashes, and removing them from the rejected rows of shards."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec
import numpy as np

from shardmill.format.root import Deletion
from shardmill.storage.store import Store
from shardmill.table.hash_files import HashEntries, read_hashes
from shardmill.table.pending_version import PendingVersion
from shardmill.tasks.dedup.keys import sort_entries
from shardmill.tasks.dedup.quarantine import clear_quarantine_file
from shardmill.tasks.executors.executor import Executor
from shardmill.threads import map_concurrently

DeletedHashes = Mapping[str, HashEntries]
"""The sorted hashes of deleted values, by column."""


def read_deleted_hashes(store: Store, deletions: Sequence[Deletion]) -> DeletedHashes:
    """Read the hash files of a version's deletions.

    Args:
        store: The dataset's store.
        deletions: The root's deletions.

    Returns:
        The hashes, merged by column.
    """
    parts_by_column: dict[str, list[HashEntries]] = {}
    file_entries = map_concurrently(lambda deletion: read_hashes(store, deletion.hashes), deletions)
    for deletion, entries in zip(deletions, file_entries, strict=True):
        parts_by_column.setdefault(deletion.column, []).append(entries)
    return {column: sort_entries(np.concatenate(parts)) for column, parts in parts_by_column.items()}


def clear_rejects(
    pending: PendingVersion,
    shard_keys: Iterable[str],
    deleted_hashes: DeletedHashes,
    executor: Executor,
    dry_run: bool = False,
) -> int:
    """Erase the raw bytes of the rejected rows that contain a deleted value.

    Args:
        pending: The version whose records are updated to reference the new quarantine files.
        shard_keys: The shards whose rejected rows are searched.
        deleted_hashes: The deleted values.
        executor: Runs the searches.
        dry_run: Whether to count only.

    Returns:
        The number of such rows.
    """
    if not deleted_hashes:
        return 0
    all_records = pending.records
    records = {key: all_records[key] for key in shard_keys if all_records[key].quarantine_files}
    paths = [path for record in records.values() for path in record.quarantine_files]
    results = dict(
        executor.map_unordered(clear_quarantine_file, paths, pending.store, deleted_hashes, dry_run)
    )
    for shard_key, record in records.items():
        new_paths = tuple(results[path].path for path in record.quarantine_files)
        if new_paths != record.quarantine_files:
            pending.update_record(shard_key, msgspec.structs.replace(record, quarantine_files=new_paths))
    return sum(result.cleared_count for result in results.values())
