"""The disk cache. It only saves downloads: it may be any size, full, read-only or deleted at any moment.

Reshuffled epochs read every block once, so replacing blocks gains nothing, and a full cache keeps its
entries. It frees space only by evicting entries that no running job reads. Any disk error is a cache miss.
"""

import errno
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import pyarrow as pa

from shardmill.storage.backends.base import BytesLike
from shardmill.storage.backends.local import read_buffer
from shardmill.storage.cache_directory import (
    DIRECTORY_OVERHEAD_BYTES,
    CacheDirectory,
    CacheEntry,
    Lease,
    compute_disk_usage,
    release_lease,
    sum_disk_usage,
)
from shardmill.storage.cache_entries import (
    CHECKSUM_BYTES,
    CachedVersion,
    CacheKey,
    compute_checksum,
    has_valid_checksum,
)
from shardmill.storage.cache_purge import DeletionPurger

_LOCKS_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
"""These disable the cache, since its size limit cannot be enforced without locks."""
_COOLDOWN_SECONDS = 2.0
"""The minimum time for which nothing is written after a write has failed, or has found no space."""
_COOLDOWN_PER_SCAN_SECOND = 50
"""Limits the directory scans of a full cache to a fiftieth of the time."""

_read_versions: weakref.WeakSet[CachedVersion] = weakref.WeakSet()
"""Leases last for one pass. This keeps a job's validation pass from evicting its own training data."""

_parent_versions: set[tuple[str, str]] = set()
"""In a process that reads on behalf of another, that process's `list_read_versions`."""


def list_read_versions() -> set[tuple[str, str]]:
    """List the dataset versions that this job has read and still has open.

    Returns:
        The identity and version of each.
    """
    return {(source.identity, str(source.version)) for source in list(_read_versions)} | _parent_versions


def inherit_read_versions(versions: Collection[tuple[str, str]]) -> None:
    """Keep this process from evicting the entries that another process reads.

    Args:
        versions: The result of `list_read_versions` in that process.
    """
    _parent_versions.update(versions)


class Cache:
    """One reader's handle on a cache directory. It is thread-safe, and holds leases until it is closed.

    Args:
        cache_dir: The parent of the `shardmill-cache` directory.
        limit: The maximum disk usage in bytes. The cache is disabled if that leaves no space for entries.
        versions: The dataset versions that the reader has open.
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str], limit: int, versions: Sequence[CachedVersion]
    ) -> None:
        self._directory = CacheDirectory(cache_dir)
        self._limit = limit
        self._versions = versions
        self._is_enabled = limit > DIRECTORY_OVERHEAD_BYTES and bool(versions)
        self._lock = threading.Lock()
        self._purger = DeletionPurger(self._directory, versions, self._lock)
        self._lease_descriptors: list[int] = []
        self._evictable: list[CacheEntry] = []
        self._cooldown_deadline = 0.0
        if self._is_enabled:
            _read_versions.update(versions)
            try:
                self._acquire_leases()
            except OSError as error:
                self._is_enabled = error.errno not in _LOCKS_UNSUPPORTED_ERRNOS
            else:
                self._purger.apply_pending_deletions(self.put_with_checksum)

    def close(self) -> None:
        """Purge the entries of deleted rows where that is now possible, and release the leases."""
        try:
            if self._lease_descriptors:
                self._purger.apply_pending_deletions(self.put_with_checksum)
        finally:
            self._release_leases()

    def get(self, key: CacheKey, is_valid: Callable[[pa.Buffer], bool]) -> pa.Buffer | None:
        """Read an entry.

        Args:
            key: The entry's key.
            is_valid: Verifies the entry's bytes. An invalid entry is deleted.

        Returns:
            The bytes, or None if the entry is missing, unreadable or invalid.
        """
        if not self._is_enabled:
            return None
        path = self._directory.get_entry_path(str(key))
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                data = read_buffer(descriptor, 0, os.fstat(descriptor).st_size)
            finally:
                os.close(descriptor)
            if is_valid(data):
                return data
            with self._lock, self._directory.lock_ledger():
                os.unlink(path)
                self._directory.rebuild_ledger()  # The corruption may have changed its size too.
        return None

    def put(self, key: CacheKey, *parts: BytesLike) -> None:
        """Write an entry atomically, unless it exists or there is no space for it.

        Args:
            key: The entry's key.
            *parts: The buffers to concatenate.
        """
        if not self._is_enabled or time.monotonic() < self._cooldown_deadline:
            return
        name = str(key)
        partial_path = self._directory.get_entry_path(name, "partial")
        try:
            descriptor = self._reserve_entry(name, sum(map(len, parts)))
            if descriptor is None:
                return
            with open(descriptor, "wb") as file:
                try:
                    file.writelines(parts)
                    file.flush()
                    os.rename(partial_path, self._directory.get_entry_path(name))
                except OSError:
                    os.unlink(partial_path)
                    raise
        except OSError:
            self._start_cooldown(_COOLDOWN_SECONDS)

    def get_verified(self, key: CacheKey) -> pa.Buffer | None:
        """Read an entry that `put_with_checksum` wrote.

        Args:
            key: The entry's key.

        Returns:
            The bytes without their checksum, or None if the entry is missing or corrupt.
        """
        data = self.get(key, has_valid_checksum)
        return None if data is None else data[:-CHECKSUM_BYTES]

    def put_with_checksum(self, key: CacheKey, data: BytesLike) -> None:
        """Write an entry whose checksum no manifest records, and append a checksum to it.

        Args:
            key: The entry's key.
            data: The entry's bytes.
        """
        self.put(key, data, compute_checksum(data))

    def get_or_compute(self, key: CacheKey, compute: Callable[[], BytesLike]) -> BytesLike:
        """Read an entry or, on a miss, compute it and cache it with a checksum.

        Args:
            key: The entry's key.
            compute: Returns the entry's bytes.

        Returns:
            The cached or computed bytes.
        """
        data = self.get_verified(key)
        if data is None:
            data = compute()
            self.put_with_checksum(key, data)
        return data

    def _acquire_leases(self) -> None:
        self._directory.create()
        with self._directory.lock_ledger():
            self._release_leases()
            self._lease_descriptors += [
                self._directory.acquire_lease(Lease(source.identity, str(source.version), self._limit))
                for source in self._versions
            ]
            self._purger.register_versions()
            if self._directory.has_partial_entries() or not self._directory.update_ledger(0, self._limit):
                self._evictable = self._list_evictable()
                self._evict_until_charged(0)

    def _release_leases(self) -> None:
        while self._lease_descriptors:
            release_lease(self._lease_descriptors.pop())

    def _reserve_entry(self, name: str, size: int) -> int | None:
        """Charge an entry to the ledger, and return a descriptor of its locked, full-size `.partial` file."""
        with self._lock:
            if time.monotonic() < self._cooldown_deadline:
                return None
            if not self._lease_descriptors or not os.fstat(self._lease_descriptors[0]).st_nlink:
                self._acquire_leases()  # The directory was deleted.
            with self._directory.lock_ledger():
                partial_path = self._directory.get_entry_path(name, "partial")
                # In this order, since another writer may rename the first to the second in between.
                if os.path.exists(partial_path) or os.path.exists(self._directory.get_entry_path(name)):
                    return None
                if not self._allocate_space(compute_disk_usage(size)):
                    return None
                descriptor = os.open(partial_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                    os.ftruncate(descriptor, size)
                except OSError:
                    os.close(descriptor)
                    raise
                return descriptor

    def _allocate_space(self, nbytes: int) -> bool:
        """Charge `nbytes` to the ledger. Scan for evictable entries if the known ones do not suffice."""
        if nbytes > self._limit - DIRECTORY_OVERHEAD_BYTES:
            return False
        if self._evict_until_charged(nbytes):
            return True
        start_time = time.monotonic()
        self._evictable = self._list_evictable()
        if self._evict_until_charged(nbytes):
            return True
        scan_seconds = time.monotonic() - start_time
        self._start_cooldown(max(_COOLDOWN_SECONDS, _COOLDOWN_PER_SCAN_SECOND * scan_seconds))
        return False

    def _evict_until_charged(self, nbytes: int) -> bool:
        while not self._directory.update_ledger(nbytes, self._limit):
            if not self._evictable:
                return False
            self._directory.delete_entry(self._evictable.pop().path)
        return True

    def _start_cooldown(self, seconds: float) -> None:
        self._cooldown_deadline = time.monotonic() + seconds

    def _list_evictable(self) -> list[CacheEntry]:
        """Rebuild the ledger, and return the entries that no job reads, with the oldest last."""
        entries = sorted(self._directory.rebuild_ledger(), key=lambda entry: -entry.modified_time)
        leases = self._directory.list_leases()
        leases += [Lease(dataset_id, version, self._limit) for dataset_id, version in list_read_versions()]
        used, evictable = self._partition_by_use(entries, leases)
        # A lowered limit also evicts entries that are in use, unless a running job has a higher limit.
        excess_bytes = sum_disk_usage(used) - max(self._limit, *(lease.limit for lease in leases))
        while excess_bytes > 0:
            entry = used.pop()
            self._directory.delete_entry(entry.path)
            excess_bytes -= entry.disk_usage
        return evictable

    def _partition_by_use(
        self, entries: Sequence[CacheEntry], leases: Sequence[Lease]
    ) -> tuple[list[CacheEntry], list[CacheEntry]]:
        """Return the entries that a leased version may read, and the other entries."""
        leased_versions: dict[str, set[str]] = {}
        for lease in leases:
            leased_versions.setdefault(lease.dataset_id, set()).add(lease.version)
        # If all jobs read this reader's version of a dataset, only that version's files are in use.
        used_file_ids = {
            source.identity: source.list_file_ids()
            for source in self._versions
            if leased_versions.get(source.identity) == {str(source.version)}
        }
        used = []
        unused = []
        for entry in entries:
            file_ids = used_file_ids.get(entry.dataset_id)
            if entry.dataset_id in leased_versions and (file_ids is None or entry.file_id in file_ids):
                used.append(entry)
            else:
                unused.append(entry)
        return used, unused
