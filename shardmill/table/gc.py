"""Garbage collection: delete the files that no retained version references.

A version is retained while it is the newest, is tagged, or was superseded within the retention. A collection
first publishes a root that lists the expired versions and holds a cutoff. Only then does it delete files, and
only those older than the cutoff. Every later writer builds on that root, so none can add a reference to a
file that is being deleted: an expired version cannot be tagged, and ingestion discards older checkpoints.
"""

import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from shardmill.durations import parse_duration
from shardmill.errors import CorruptionError, DiskFullError, StorageError
from shardmill.format.chunk import get_chunk_path, get_outline_path
from shardmill.format.manifest import list_manifest_paths, read_manifest
from shardmill.format.root import ID_PATTERN, Root, Segment, get_root_path
from shardmill.format.root_lookup import find_root
from shardmill.phrases import format_count, format_list
from shardmill.sizes import format_size
from shardmill.storage.store import Store
from shardmill.table.commit import CommitFailedError, commit_update, create_next_root, read_store_time
from shardmill.table.count_files import COUNT_FILE_PATTERN, COUNTS_DIRECTORY, find_retained_count_files
from shardmill.table.hash_files import get_hash_file_name
from shardmill.table.history import read_roots
from shardmill.table.records import parse_records
from shardmill.threads import map_concurrently

DEFAULT_RETENTION = "30d"

_COLLECTABLE_PATTERNS = {
    "chunks": rf"{ID_PATTERN}\.arrow",
    "outlines": rf"{ID_PATTERN}\.arrow",
    "manifests": rf"{ID_PATTERN}\.(sources|chunks|counts|statistics|lengths|blocks(-\d+)?)\.parquet",
    COUNTS_DIRECTORY: COUNT_FILE_PATTERN,
    "hashes": rf"{ID_PATTERN}\.(bin|u64)",
    "receipts": rf"{ID_PATTERN}\.arrow",
    "rejects": rf"{ID_PATTERN}\.(arrow|json)",
}
"""The exact file names that shardmill writes, by directory. No other file is deleted."""

_WRITTEN_PATTERNS = {**_COLLECTABLE_PATTERNS, "versions": r"\d{10}\.json|hint|clock"}

_MIN_TEMPORARY_FILE_AGE = 86_400
"""In seconds. A younger temporary file may still be open, regardless of the retention."""

_MAX_SUGGESTED_FILE_COUNT = 5


@dataclass(frozen=True)
class GcReport:
    """What a garbage collection did, or in a dry run would do.

    Attributes:
        dataset: The dataset's URL.
        dry_run: Whether this was a dry run.
        version: The version that records the collection, or None if nothing was deleted.
        versions_expired: The versions that it expired.
        files: The names of the deleted files.
        size: Their total size in bytes.
        failed: The cause for each file that could not be deleted.
        linked: The directories that are symbolic links out of the dataset. Nothing in them is deleted.
        tags_with_deleted_rows: The tags on versions that precede a deletion of rows.
        versions_with_deleted_rows: The untagged versions that precede one, and that the retention keeps.
    """

    dataset: str
    dry_run: bool
    version: int | None
    versions_expired: list[int]
    files: list[str]
    size: int
    failed: dict[str, str]
    linked: list[str]
    tags_with_deleted_rows: list[str]
    versions_with_deleted_rows: list[int]

    def raise_if_failed(self) -> None:
        """Check that all garbage was deleted.

        Raises:
            StorageError: If `failed` is not empty.
        """
        if self.failed:
            causes = format_list(f"{name} ({cause})" for name, cause in self.failed.items())
            raise StorageError(
                f"Failed to delete {format_count(len(self.failed), 'file')} of {self.dataset}: {causes}. "
                "No version references them, and the next gc retries."
            )

    def format_lines(self) -> list[str]:
        """Return the report as lines for a terminal."""
        if not self.files and not self.failed:
            return [f"Nothing to delete in {self.dataset}.", *self._format_warnings()]
        delete_verb = "Would delete" if self.dry_run else "Deleted"
        file_count = format_count(len(self.files), "file")
        lines = [f"{delete_verb} {file_count} of {self.dataset}: {format_size(self.size)}."]
        if self.versions_expired:
            expire_verb = "Would expire" if self.dry_run else "Expired"
            version_count = format_count(len(self.versions_expired), "version")
            lines.append(f"{expire_verb} {version_count}: {_format_versions(self.versions_expired)}.")
        return lines + self._format_warnings()

    def _format_warnings(self) -> list[str]:
        warnings = []
        if self.linked:
            warnings.append(f"Skipped, as symbolic links out of the dataset: {format_list(self.linked)}.")
        if self.tags_with_deleted_rows:
            tags = ", ".join(self.tags_with_deleted_rows)
            warnings.append(
                f"Tags on versions from before a deletion keep the deleted rows: {tags}. "
                "To remove the rows, delete or move those tags, and run gc again."
            )
        if self.versions_with_deleted_rows:
            version_count = format_count(len(self.versions_with_deleted_rows), "version")
            warnings.append(
                f"The retention keeps {version_count} from before a deletion, with the deleted rows. "
                "A shorter --retention removes them, but any job that still reads one then fails."
            )
        return warnings


@dataclass(frozen=True)
class _Garbage:
    expired_versions: list[int]
    sizes_by_name: dict[str, int]
    tags_with_deleted_rows: list[str]
    versions_with_deleted_rows: list[int]


def collect_garbage(store: Store, retention: str = DEFAULT_RETENTION, *, dry_run: bool = False) -> GcReport:
    """Expire old versions, and delete the old files that no retained version references.

    Args:
        store: The dataset's store.
        retention: How long a superseded version stays readable, such as "30d".
        dry_run: Whether to report without writing or deleting anything.

    Returns:
        The report, which also lists the files that could not be deleted.

    Raises:
        UsageError: If `retention` is not a duration.
        CorruptionError: If a retained version's manifest is corrupt. Nothing is deleted then.
        DiskFullError: If the new root cannot be written. The message lists files that are safe to delete.
    """
    retention_seconds = parse_duration(retention, "retention")
    try:
        return _expire_and_delete(store, retention_seconds, dry_run)
    except (CommitFailedError, DiskFullError) as error:
        if not isinstance(error, DiskFullError) and not isinstance(error.__cause__, DiskFullError):
            raise
        raise DiskFullError(f"{error} {_describe_manual_cleanup(store, retention_seconds)}") from None


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the fewest ranges that cover the same integers, in ascending order.

    Args:
        ranges: Inclusive (first, last) pairs, in any order.
    """
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last))
        else:
            merged.append((first, last))
    return merged


def _expire_and_delete(store: Store, retention_seconds: float, dry_run: bool) -> GcReport:
    newest_root = find_root(store)
    now = time.time() if dry_run else read_store_time(store)  # Reading the store's clock is a write.
    listing = _Listing(store, now, retention_seconds)
    garbage = _Garbage([], {}, [], [])

    def update_root(base: Root | None) -> Root | None:
        nonlocal garbage
        assert base is not None
        garbage = listing.find_garbage(base)
        if not garbage.sizes_by_name:
            return None
        versions = garbage.expired_versions
        summary = {"versions_expired": len(versions), "files_deleted": len(garbage.sizes_by_name)}
        expired = merge_ranges([*base.expired, *((version, version) for version in versions)])
        return create_next_root(base, "gc", summary, expired=expired, cutoff=max(base.cutoff, listing.cutoff))

    root = update_root(newest_root) if dry_run else commit_update(store, update_root)
    failures = {} if dry_run else store.delete(garbage.sizes_by_name)
    deleted_sizes = {name: size for name, size in garbage.sizes_by_name.items() if name not in failures}
    return GcReport(
        dataset=store.url,
        dry_run=dry_run,
        version=root.version if root and not dry_run else None,
        versions_expired=garbage.expired_versions if root else [],
        files=list(deleted_sizes),
        size=sum(deleted_sizes.values()),
        failed=failures,
        linked=listing.linked_directories,
        tags_with_deleted_rows=garbage.tags_with_deleted_rows,
        versions_with_deleted_rows=garbage.versions_with_deleted_rows,
    )


def _describe_manual_cleanup(store: Store, retention_seconds: float) -> str:
    """Manifests are not suggested, so that the next collection finds garbage and records the expiry."""
    sizes = _Listing(store, time.time(), retention_seconds).find_garbage(find_root(store)).sizes_by_name
    names = [name for name in sizes if not name.startswith("manifests/")]
    if not names:
        return "Nothing was deleted. Free some space elsewhere on this disk, and run gc again."
    names.sort(key=lambda name: sizes[name], reverse=True)
    lines = [
        "Nothing was deleted, since gc first records what it expires. While no other command changes the "
        "dataset, these files are safe to delete. Delete them, and run gc again:"
    ]
    for name in names[:_MAX_SUGGESTED_FILE_COUNT]:
        lines.append(f"  {store.get_url(name)} ({format_size(sizes[name])})")
    return "\n".join(lines)


def _format_versions(versions: Iterable[int]) -> str:
    ranges = merge_ranges((version, version) for version in versions)
    return format_list(str(first) if first == last else f"{first} to {last}" for first, last in ranges)


class _Listing:
    """A snapshot of the dataset's files. Any file that is written later is newer than the cutoff."""

    def __init__(self, store: Store, now: float, retention_seconds: float) -> None:
        self.cutoff = now - retention_seconds
        self.linked_directories = [
            directory for directory in _WRITTEN_PATTERNS if not store.is_inside_root(f"{directory}/")
        ]
        self._store = store
        self._modified_times: dict[str, float] = {}
        self._old_file_sizes: dict[str, int] = {}
        temporary_cutoff = min(self.cutoff, now - _MIN_TEMPORARY_FILE_AGE)
        complete_pattern = _compile_name_pattern(_COLLECTABLE_PATTERNS)
        temporary_pattern = _compile_name_pattern(_WRITTEN_PATTERNS, rf"\.{ID_PATTERN}\.tmp")
        for directory in _WRITTEN_PATTERNS:
            for name, file in store.list(directory).items():
                self._modified_times[name] = file.modified_time
                is_old = file.modified_time < self.cutoff and complete_pattern.fullmatch(name)
                is_abandoned = file.modified_time < temporary_cutoff and temporary_pattern.fullmatch(name)
                if (is_old or is_abandoned) and directory not in self.linked_directories:
                    self._old_file_sizes[name] = file.size or 0

    def find_garbage(self, base: Root) -> _Garbage:
        live_versions = [version for version in range(1, base.version + 1) if not base.has_expired(version)]
        pinned = {base.version, *base.tags.values()}
        retained = {
            version
            for version in live_versions
            if version in pinned or self._get_superseded_time(version) >= self.cutoff
        }
        try:
            referenced_names = self._list_version_files(retained, base.last_deletion)
        except CorruptionError as error:
            raise CorruptionError(f"Nothing was deleted: a retained version is damaged. {error}") from None
        return _Garbage(
            expired_versions=[version for version in live_versions if version not in retained],
            sizes_by_name={
                name: size for name, size in self._old_file_sizes.items() if name not in referenced_names
            },
            tags_with_deleted_rows=sorted(
                tag for tag, version in base.tags.items() if version < base.last_deletion
            ),
            versions_with_deleted_rows=sorted(
                version for version in retained - pinned if version < base.last_deletion
            ),
        )

    def _get_superseded_time(self, version: int) -> float:
        return self._modified_times.get(get_root_path(version + 1), math.inf)

    def _list_version_files(self, versions: Iterable[int], last_deletion: int) -> set[str]:
        roots = read_roots(self._store, versions)
        segments = {segment.id: segment for root in roots for segment in root.segments}
        names = {get_hash_file_name(deletion.hashes) for root in roots for deletion in root.deletions}
        for segment_names in map_concurrently(self._list_segment_files, segments.values()):
            names.update(segment_names)
        return names | find_retained_count_files(self._store, self._modified_times, roots, last_deletion)

    def _list_segment_files(self, segment: Segment) -> list[str]:
        chunk_ids = read_manifest(self._store, segment, "chunks", ["id"])["id"].to_pylist()
        names = [
            *list_manifest_paths(segment),
            *map(get_chunk_path, chunk_ids),
            *map(get_outline_path, chunk_ids),
        ]
        sources = read_manifest(self._store, segment, "sources", ["url", "quarantine", "hashes"])
        for record in parse_records(sources):
            names += record.quarantine_files
            names += (get_hash_file_name(hash_range.file_id) for hash_range in record.hash_ranges)
        return names


def _compile_name_pattern(patterns: dict[str, str], suffix: str = "") -> re.Pattern[str]:
    alternatives = [f"{directory}/(?:{pattern}){suffix}" for directory, pattern in patterns.items()]
    return re.compile("|".join(alternatives))
