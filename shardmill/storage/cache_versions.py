"""Which dataset versions use a cache directory, and which deletions have yet to be applied to its entries.

    shardmill-cache/versions/DATASET-VERSION.reader     locked by each process that has the version open
    shardmill-cache/versions/DATASET-VERSION.pending    entries of versions before VERSION may be cached
    shardmill-cache/versions/DATASET-VERSION.purged     those entries have been evicted

The files are empty. They have a directory of their own so that reading them never lists the entries.
"""

import fcntl
import os
import re
import weakref
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shardmill.storage.file_locks import delete_if_unlocked

_FILE_NAME = re.compile(r"(?P<dataset_id>[0-9a-f]{32})-(?P<version>\d+)\.(?P<suffix>reader|pending|purged)")


@dataclass(frozen=True)
class Deletion:
    """The newest deletion that any job has seen in a dataset.

    Attributes:
        dataset_id: The dataset's id.
        version: The dataset's `last_deletion`: earlier versions may hold deleted rows.
        is_pending: Whether entries of those versions may still be cached.
    """

    dataset_id: str
    version: int
    is_pending: bool


class ReaderLock:
    """A shared lock on a `.reader` file, held until this object is garbage-collected.

    Args:
        path: The file, which is created if it is missing.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        # No LOCK_UN: a forked process shares the lock, and may still have the version open.
        weakref.finalize(self, os.close, self._descriptor)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def is_valid(self) -> bool:
        """Test whether other processes can see the lock.

        Returns:
            False if the file has been unlinked.
        """
        return os.fstat(self._descriptor).st_nlink > 0


class VersionRegistry:
    """Operations on the `versions` directory. They raise `OSError`.

    All methods but `create` and `list_deletions` require the ledger lock.

    Args:
        cache_path: The path of the `shardmill-cache` directory.
    """

    def __init__(self, cache_path: str) -> None:
        self._directory = Path(cache_path, "versions")

    def create(self) -> None:
        """Create the directory if it is missing."""
        self._directory.mkdir(0o700, exist_ok=True)

    def register_reader(self, dataset_id: str, version: int) -> ReaderLock:
        """Mark a version as open, and remove the dataset's `.reader` files that no process has locked.

        Args:
            dataset_id: The dataset's id.
            version: The version number.

        Returns:
            The lock that keeps the version open.
        """
        self.list_open_versions(dataset_id)
        return ReaderLock(self._directory / f"{dataset_id}-{version}.reader")

    def list_open_versions(self, dataset_id: str) -> set[int]:
        """List the open versions of a dataset, and remove its other `.reader` files.

        Args:
            dataset_id: The dataset's id.

        Returns:
            The versions that any process has open.
        """
        return {
            int(match["version"])
            for match in self._list_files()
            if match["dataset_id"] == dataset_id
            and match["suffix"] == "reader"
            and not delete_if_unlocked(self._directory / match[0])
        }

    def list_deletions(self) -> dict[str, Deletion]:
        """Read the recorded deletions.

        Returns:
            The deletions by dataset id.
        """
        return {
            match["dataset_id"]: Deletion(
                match["dataset_id"], int(match["version"]), is_pending=match["suffix"] == "pending"
            )
            for match in self._list_files()
            if match["suffix"] != "reader"
        }

    def record_deletion(self, deletion: Deletion, previous: Deletion | None) -> None:
        """Atomically replace a dataset's record.

        Args:
            deletion: The new record.
            previous: The current record, if there is one.
        """
        if previous is None:
            self._get_path(deletion).touch(0o600)
        else:
            self._get_path(previous).rename(self._get_path(deletion))

    def clear(self, leased_datasets: Collection[str]) -> None:
        """Remove the files of every dataset that has no lease.

        Args:
            leased_datasets: The ids of the datasets to keep, whose jobs may still write entries.
        """
        for match in self._list_files():
            if match["dataset_id"] not in leased_datasets:
                (self._directory / match[0]).unlink(missing_ok=True)

    def _get_path(self, deletion: Deletion) -> Path:
        suffix = "pending" if deletion.is_pending else "purged"
        return self._directory / f"{deletion.dataset_id}-{deletion.version}.{suffix}"

    def _list_files(self) -> list[re.Match[str]]:
        with suppress(FileNotFoundError):
            return [match for match in map(_FILE_NAME.fullmatch, os.listdir(self._directory)) if match]
        return []
