"""Evict the cache entries that may hold deleted rows, even if there is free space.

They are evicted once no process has a version from before the deletion open.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from shardmill.errors import ShardmillError
from shardmill.storage.cache_directory import CacheDirectory, CacheEntry
from shardmill.storage.cache_entries import CHECKSUM_BYTES, CachedVersion, CacheKey, has_valid_checksum
from shardmill.storage.cache_versions import Deletion, ReaderLock

PutEntry = Callable[[CacheKey, bytes], None]
"""Caches bytes, followed by their checksum."""

_FILE_LIST_PREFIX = "0" * 16
"""A file list's key has this prefix and the version number in place of a file id."""

_reader_locks: weakref.WeakKeyDictionary[CachedVersion, dict[str, ReaderLock]] = weakref.WeakKeyDictionary()
"""By cache path. Unlike a lease, these also protect a version from a purge between passes."""


class DeletionPurger:
    """Records the deletions that one reader's versions reveal, and applies those that are pending.

    Args:
        directory: The cache directory.
        versions: The dataset versions that the reader has open.
        lock: Serializes this process's threads, which share the directory's ledger lock.
    """

    def __init__(
        self, directory: CacheDirectory, versions: Sequence[CachedVersion], lock: threading.Lock
    ) -> None:
        self._directory = directory
        self._versions = versions
        self._lock = lock

    def register_versions(self) -> None:
        """Mark each version as open, and record the deletion that it follows or predates as pending."""
        registry = self._directory.versions
        deletions = registry.list_deletions()
        for source in self._versions:
            if not isinstance(source.version, int):
                continue  # Parquet files that are read in place have no deletions.
            locks = _reader_locks.setdefault(source, {})
            lock = locks.get(self._directory.path)
            if lock is None or not lock.is_valid():
                locks[self._directory.path] = registry.register_reader(source.identity, source.version)

            recorded = deletions.get(source.identity)
            recorded_version = recorded.version if recorded else 0
            is_new_deletion = source.last_deletion > recorded_version
            may_cache_deleted_rows = source.version < recorded_version
            if is_new_deletion or may_cache_deleted_rows:
                newest_version = max(source.last_deletion, recorded_version)
                deletions[source.identity] = Deletion(source.identity, newest_version, is_pending=True)
                registry.record_deletion(deletions[source.identity], recorded)

    def apply_pending_deletions(self, put_entry: PutEntry) -> None:
        """Purge each dataset that has a pending deletion. After a failure, the deletion stays pending.

        Args:
            put_entry: Caches the file list of each open version, for the purges of other jobs.
        """
        with suppress(OSError):
            for deletion in self._directory.versions.list_deletions().values():
                if deletion.is_pending:
                    with suppress(OSError, ShardmillError):
                        self._apply_deletion(deletion, put_entry)

    def _apply_deletion(self, deletion: Deletion, put_entry: PutEntry) -> None:
        sources = {
            source.version: source
            for source in self._versions
            if source.identity == deletion.dataset_id
            and isinstance(source.version, int)
            and source.version >= deletion.version
        }
        with self._directory.lock_ledger():
            open_versions = self._directory.versions.list_open_versions(deletion.dataset_id)
        if all(version in sources or self._has_file_list(deletion, version) for version in open_versions):
            # `list_file_ids` may download manifests, so it runs without the ledger lock.
            self._purge_dataset(
                deletion, {version: source.list_file_ids() for version, source in sources.items()}
            )
        # With these lists, a job that reads another version or dataset can purge later.
        for version, source in sources.items():
            if not self._has_file_list(deletion, version):
                file_list = " ".join(source.list_file_ids()).encode()
                put_entry(_make_file_list_key(deletion.dataset_id, version), file_list)

    def _has_file_list(self, deletion: Deletion, version: int) -> bool:
        """Return whether `version` is free of the deleted rows, and the ids of its files are cached."""
        path = self._directory.get_entry_path(str(_make_file_list_key(deletion.dataset_id, version)))
        return version >= deletion.version and os.path.exists(path)

    def _purge_dataset(self, deletion: Deletion, known_file_ids: Mapping[int, Collection[str]]) -> None:
        """Evict the dataset's entries, but for the files of versions from `deletion.version` on.

        Does nothing while a version is open that is older, or whose file ids are unknown.
        """
        registry = self._directory.versions
        with self._lock, self._directory.lock_ledger():
            if registry.list_deletions().get(deletion.dataset_id) != deletion:
                return
            entries = [
                entry for entry in self._directory.rebuild_ledger() if entry.dataset_id == deletion.dataset_id
            ]
            file_ids = {**self._read_file_lists(deletion, entries), **known_file_ids}
            open_versions = registry.list_open_versions(deletion.dataset_id)
            open_versions.update(
                int(lease.version)
                for lease in self._directory.list_leases()
                if lease.dataset_id == deletion.dataset_id
            )
            if not open_versions.issubset(file_ids):
                return
            retained_ids = {_make_file_list_key(deletion.dataset_id, version).file_id for version in file_ids}
            retained_ids.update(*file_ids.values())
            for entry in entries:
                if entry.file_id not in retained_ids:
                    self._directory.delete_entry(entry.path)
            registry.record_deletion(replace(deletion, is_pending=False), deletion)

    def _read_file_lists(self, deletion: Deletion, entries: Sequence[CacheEntry]) -> dict[int, list[str]]:
        """Return the cached file ids of each version from `deletion.version` on. Evicts corrupt lists."""
        file_ids = {}
        for entry in entries:
            version = int(entry.file_id, 16)
            if entry.file_id.startswith(_FILE_LIST_PREFIX) and version >= deletion.version:
                with open(entry.path, "rb") as file:
                    data = file.read()
                if has_valid_checksum(data):
                    file_ids[version] = data[:-CHECKSUM_BYTES].decode().split()
                else:
                    self._directory.delete_entry(entry.path)
        return file_ids


def _make_file_list_key(dataset_id: str, version: int) -> CacheKey:
    return CacheKey(dataset_id, f"{_FILE_LIST_PREFIX}{version:016x}", 0)
