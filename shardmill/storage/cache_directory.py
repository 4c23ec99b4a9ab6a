"""The files of a cache directory, and the ledger that limits their total size across processes.

    shardmill-cache/ledger                           the bytes that are used or reserved. Also the lock
    shardmill-cache/DATASET-FILE-KEY.entry           one cached block or selection
    shardmill-cache/DATASET-FILE-KEY.partial         one being written: at full size, locked by its writer
    shardmill-cache/DATASET-VERSION-LIMIT.lease      empty, locked by each job that is reading that version
    shardmill-cache/versions/                        open versions and deletions: see `cache_versions`

Space is charged to the ledger before it is used, so a crash can only leave the total too high. The locks are
`flock`s, which are released when their process exits. Files with other names are ignored.
"""

import fcntl
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardmill.storage.cache_versions import VersionRegistry
from shardmill.storage.file_locks import delete_if_unlocked, try_lock

_PAGE_BYTES = 4096
_FILE_NAME_BYTES = 256
DIRECTORY_OVERHEAD_BYTES = 4 * _PAGE_BYTES
"""The disk usage of the directories and the ledger, without any entry."""

_ENTRY_NAME = re.compile(r"(([0-9a-f]{32})-([0-9a-f]{32})-[0-9a-f]{16})\.(?:entry|partial)")
_LEASE_NAME = re.compile(r"([0-9a-f]{32})-(\w+)-(\d+)\.lease")
_LEDGER_DIGITS = 20
_LOCK_TIMEOUT = 5.0


@dataclass(frozen=True)
class CacheEntry:
    """An entry on disk, which may still be being written.

    Attributes:
        path: The path of its `.entry` file.
        dataset_id: The `dataset_id` of its key.
        file_id: The `file_id` of its key.
        disk_usage: The bytes that it is charged in the ledger.
        modified_time: Its file's modification time in seconds.
    """

    path: str
    dataset_id: str
    file_id: str
    disk_usage: int
    modified_time: float


@dataclass(frozen=True)
class Lease:
    """A job's declaration that it is reading a dataset version.

    Attributes:
        dataset_id: The dataset's id.
        version: The version, as text.
        limit: The job's cache size limit in bytes.
    """

    dataset_id: str
    version: str
    limit: int


class CacheDirectory:
    """Operations on the files of a cache. They raise `OSError`.

    All methods but `create`, `get_entry_path` and `lock_ledger` require the ledger lock.

    Args:
        cache_dir: The parent of the `shardmill-cache` directory.

    Attributes:
        path: The absolute path of the `shardmill-cache` directory.
        versions: The registry of open versions and deletions.
    """

    def __init__(self, cache_dir: str | os.PathLike[str]) -> None:
        self.path = os.path.join(os.path.abspath(os.path.expanduser(cache_dir)), "shardmill-cache")
        self.versions = VersionRegistry(self.path)
        self._ledger_path = f"{self.path}/ledger"

    def create(self) -> None:
        """Create any missing directories, accessible only to the current user."""
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        os.makedirs(self.path, 0o700, exist_ok=True)
        self.versions.create()

    def get_entry_path(self, name: str, suffix: str = "entry") -> str:
        """Return the path of an entry's file.

        Args:
            name: The string form of its `CacheKey`.
            suffix: "entry", or "partial" for the file that is being written.

        Returns:
            The absolute path.
        """
        return f"{self.path}/{name}.{suffix}"

    @contextmanager
    def lock_ledger(self) -> Iterator[None]:
        """Hold the ledger lock, which excludes other processes, for the duration of a `with` block.

        Raises:
            TimeoutError: If another process holds the lock for too long, such as one stopped in a debugger.
        """
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while True:
            # On NFS, only a file that is open for writing can be locked.
            with open(self._open_ledger(), "r+b", buffering=0) as ledger:
                # A ledger that was deleted after it was opened would not exclude its replacement's holder.
                if try_lock(ledger.fileno()) and _is_same_file(self._ledger_path, ledger.fileno()):
                    try:
                        yield
                    finally:
                        fcntl.flock(ledger, fcntl.LOCK_UN)  # See `release_lease`.
                    return
            if time.monotonic() > deadline:
                raise TimeoutError(f"{self.path} is still locked after {_LOCK_TIMEOUT:g} seconds")
            time.sleep(0.001)

    def update_ledger(self, delta_bytes: int, limit: float = math.inf) -> bool:
        """Add to the recorded disk usage. A missing or corrupt ledger is rebuilt first.

        Args:
            delta_bytes: The bytes to add, which may be negative.
            limit: The maximum total in bytes.

        Returns:
            False if the total would exceed `limit`. Nothing is added then.
        """
        descriptor = self._open_ledger()
        try:
            content = os.pread(descriptor, _LEDGER_DIGITS, 0)
            if len(content) == _LEDGER_DIGITS and content.isdigit():
                used_bytes = int(content)
            else:
                used_bytes = sum_disk_usage(self.list_entries())
            is_within_limit = used_bytes + delta_bytes <= limit
            if is_within_limit:
                used_bytes += delta_bytes
            os.pwrite(descriptor, _encode_ledger(used_bytes), 0)
            return is_within_limit
        finally:
            os.close(descriptor)

    def rebuild_ledger(self) -> list[CacheEntry]:
        """Recompute the ledger from the files, which corrects it after crashes and manual deletions.

        Returns:
            The entries that were counted.
        """
        entries = self.list_entries()
        Path(self._ledger_path).write_bytes(_encode_ledger(sum_disk_usage(entries)))
        return entries

    def list_entries(self) -> list[CacheEntry]:
        """Scan the directory, and delete the `.partial` files of writers that have exited.

        Returns:
            Every entry, including those that are being written.
        """
        # A listing may miss a file that is being renamed, but not twice.
        file_names = {*os.listdir(self.path), *os.listdir(self.path)}
        keys = {match.groups() for match in map(_ENTRY_NAME.fullmatch, file_names) if match}
        entries = []
        for name, dataset_id, file_id in keys:
            entry_path = self.get_entry_path(name)
            partial_path = self.get_entry_path(name, "partial")
            is_being_written = f"{name}.partial" in file_names and not delete_if_unlocked(partial_path)
            # Its writer may rename it at any moment.
            candidate_paths = [partial_path, entry_path] if is_being_written else [entry_path]
            for path in candidate_paths:
                with suppress(FileNotFoundError):
                    status = os.stat(path)
                    disk_usage = compute_disk_usage(status.st_size)
                    entries.append(CacheEntry(entry_path, dataset_id, file_id, disk_usage, status.st_mtime))
                    break
        return entries

    def delete_entry(self, path: str) -> None:
        """Delete an entry, and subtract it from the ledger.

        Args:
            path: The path of its `.entry` file, which may be missing.
        """
        with suppress(FileNotFoundError):
            size = os.stat(path).st_size
            # Rebuilds a missing ledger now. One that is rebuilt after the unlink would be lowered twice.
            self.update_ledger(0)
            os.unlink(path)
            self.update_ledger(-compute_disk_usage(size))

    def clear(self) -> int:
        """Delete every entry that is not being written.

        Returns:
            The number of bytes freed.
        """
        entries = self.list_entries()
        for entry in entries:
            Path(entry.path).unlink(missing_ok=True)
        self.versions.clear({lease.dataset_id for lease in self.list_leases()})
        remaining_entries = self.rebuild_ledger()
        if not remaining_entries:
            os.unlink(self._ledger_path)
        return sum_disk_usage(entries) - sum_disk_usage(remaining_entries)

    def acquire_lease(self, lease: Lease) -> int:
        """Take a shared lock on a lease's file.

        Args:
            lease: The lease to hold.

        Returns:
            The file descriptor to pass to `release_lease`.
        """
        path = f"{self.path}/{lease.dataset_id}-{lease.version}-{lease.limit}.lease"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def list_leases(self) -> list[Lease]:
        """Delete the lease files that no process has locked, and list the others.

        Returns:
            The leases of running jobs.
        """
        leases = []
        for file_name in os.listdir(self.path):
            match = _LEASE_NAME.fullmatch(file_name)
            if match and not delete_if_unlocked(f"{self.path}/{file_name}"):
                dataset_id, version, limit = match.groups()
                leases.append(Lease(dataset_id, version, int(limit)))
        return leases

    def has_partial_entries(self) -> bool:
        """Test for entries that are being written, or whose writers crashed.

        Returns:
            Whether a `.partial` file exists.
        """
        return any(name.endswith(".partial") for name in os.listdir(self.path))

    def _open_ledger(self) -> int:
        return os.open(self._ledger_path, os.O_RDWR | os.O_CREAT, 0o600)


def get_default_cache_dir() -> Path:
    """Return the default `cache_dir`.

    Returns:
        `shardmill` in `$XDG_CACHE_HOME` or, if that is unset, in `~/.cache`.
    """
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardmill"


def compute_disk_usage(size: int) -> int:
    """Estimate the disk space of one file.

    Args:
        size: The file's size in bytes.

    Returns:
        The size rounded up to complete pages, plus an allowance for its directory entry.
    """
    page_count = -(-size // _PAGE_BYTES)
    return page_count * _PAGE_BYTES + _FILE_NAME_BYTES


def sum_disk_usage(entries: Iterable[CacheEntry]) -> int:
    """Estimate the disk space of a cache.

    Args:
        entries: Its entries.

    Returns:
        Their disk usage in bytes, plus `DIRECTORY_OVERHEAD_BYTES`.
    """
    return DIRECTORY_OVERHEAD_BYTES + sum(entry.disk_usage for entry in entries)


def release_lease(descriptor: int) -> None:
    """Unlock and close a lease's file.

    Args:
        descriptor: The result of `CacheDirectory.acquire_lease`.
    """
    # Closing alone would leave the lock with any child that has been forked since it was taken.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _encode_ledger(used_bytes: int) -> bytes:
    return b"%0*d" % (_LEDGER_DIGITS, used_bytes)


def _is_same_file(path: str, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.stat(path), os.fstat(descriptor))
    return False
