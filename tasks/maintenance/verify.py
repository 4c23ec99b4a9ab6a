"""Check all files of a version, and repair it by converting the sources of the damaged ones again.

Manifests are checked in this process, one segment at a time. Workers read the chunks, and return only the
damage that they find.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pyarrow as pa

from shardmill.errors import CorruptionError, ShardmillError, UsageError
from shardmill.format.chunk import CHUNK_BYTES, get_chunk_path
from shardmill.format.root import Root, get_root_path
from shardmill.format.root_lookup import find_root
from shardmill.offsets import group_by_size
from shardmill.phrases import format_count
from shardmill.sizes import format_size
from shardmill.storage.file import StorageOptions
from shardmill.storage.store import Store
from shardmill.table.count_files import find_corrupt_count_files
from shardmill.table.hash_files import get_hash_file_name
from shardmill.table.records import parse_records
from shardmill.tasks.config.transform import Transform
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.maintenance.damage import (
    Damage,
    check_chunks,
    check_hash_file,
    check_manifests,
    check_optional_manifests,
)
from shardmill.tasks.maintenance.repair import RepairOptions, repair_sources
from shardmill.tasks.progress import Observer, Progress
from shardmill.tasks.report import Report

_MAX_CHUNKS_PER_TASK = 32
"""Small chunks share a task, up to this number or `CHUNK_BYTES`."""


@dataclass
class VerifyReport:
    """The result of a verification.

    Attributes:
        dataset: The dataset's URL.
        version: The version that was checked.
        chunks: Its number of chunks.
        rows: Its number of rows.
        size: The stored size of its chunks, in bytes.
        damage: The problems that were found.
        repair: The report of the repair, if one was published.
        unrepaired: Why a requested repair failed.
    """

    dataset: str
    version: int
    chunks: int
    rows: int
    size: int
    damage: list[Damage] = field(default_factory=list)
    repair: Report | None = None
    unrepaired: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the version is intact, or was repaired."""
        return not self.damage or (self.repair is not None and self.unrepaired is None)

    def as_dict(self) -> dict[str, Any]:
        """Convert the report for `--json`.

        Returns:
            The fields, and `ok`.
        """
        return {"ok": self.ok, **asdict(self)}

    def lines(self) -> list[str]:
        """Format the report for a terminal or a log.

        Returns:
            The lines of text.
        """
        counts = f"{format_count(self.rows, 'row')} in {format_count(self.chunks, 'chunk')}"
        state = "damaged" if self.damage else "intact"
        lines = [f"Version {self.version} of {self.dataset} is {state}: {counts}, {format_size(self.size)}."]
        lines += [f"  {damage}" for damage in self.damage]
        if self.repair and self.ok:
            lines.append(f"Repaired as version {self.repair.version}. Earlier versions keep their damage.")
        return lines

    def raise_if_damaged(self) -> None:
        """Turn unrepaired damage into an error.

        Raises:
            CorruptionError: Unless `ok`.
        """
        if self.unrepaired:
            raise CorruptionError(f"Cannot repair {self.dataset}. {self.unrepaired}")
        if not self.ok:
            raise CorruptionError(
                f"{self.dataset} has {format_count(len(self.damage), 'fault')}. Restore the files from a "
                f"copy, or convert their sources again with: shardmill verify {self.dataset} --repair"
            )


def verify_dataset(
    dataset: str,
    executor: Executor,
    *,
    version: int | str | None = None,
    repair: bool = False,
    transform: Transform | None = None,
    reader: str | None = None,
    observer: Observer | None = None,
    options: StorageOptions | None = None,
    source_options: StorageOptions | None = None,
) -> VerifyReport:
    """Check a version's files against its manifests.

    Args:
        dataset: The dataset's URL.
        executor: Reads the chunks, and runs the repair.
        version: A version number or a tag. Defaults to the newest.
        repair: Whether to convert the sources of damaged files again.
        transform: The dataset's transform, which a repair runs only if it is named here.
        reader: Likewise, its custom reader.
        observer: Receives stages, progress and warnings.
        options: The fsspec options of the dataset.
        source_options: The fsspec options of the sources.

    Returns:
        The report. Damage and a failed repair are reported in it, and not raised.

    Raises:
        UsageError: If `repair` is set, and `version` is not the newest.
        DatasetError: If the version does not exist, or has expired.
    """
    observer = observer or Observer()
    store = Store(dataset, options)
    root = find_root(store, version)
    if repair and version is not None and root.version != find_root(store).version:
        raise UsageError(f"Version {root.version} is immutable. Only the newest version can be repaired.")
    report = observer.run_stage("verify", lambda: _check_version(store, root, executor, observer))
    _check_count_files(store, repair, observer)
    if report.damage:
        find_root(store, root.version)  # Raises if the files are missing because the version has expired.
    if report.damage and repair:
        repair_options = RepairOptions(transform, reader, source_options)
        try:
            urls = _collect_damaged_sources(report.damage)
            report.repair = repair_sources(store, urls, repair_options, executor, observer)
        except ShardmillError as error:
            report.unrepaired = str(error)
    return report


def _check_version(store: Store, root: Root, executor: Executor, observer: Observer) -> VerifyReport:
    total_chunk_count = sum(segment.chunk_count for segment in root.segments)
    total_bytes = sum(segment.size for segment in root.segments)
    executor.validate_paths_visible([store.get_url(get_root_path(root.version))])
    damage: list[Damage] = []
    checked_bytes = row_count = chunk_count = 0
    hash_file_sources: dict[str, list[str | None]] = {deletion.hashes: [None] for deletion in root.deletions}
    for segment in root.segments:
        manifest, manifest_damage = check_manifests(store, segment)
        damage += manifest_damage
        if manifest is None:
            continue
        unreadable, inconsistent = check_optional_manifests(store, segment, manifest)
        damage += inconsistent
        for entry in unreadable:
            observer.warn(f"{entry} It only repeats other manifests, so loaders read those, more slowly.")
        for record in parse_records(manifest.sources):
            for hash_range in record.hash_ranges:
                hash_file_sources.setdefault(hash_range.file_id, []).append(record.url)
        tasks = _iter_tasks(manifest.chunks)
        for task, task_damage in executor.map_unordered(_run_task, tasks, store, work_nbytes=total_bytes):
            damage += task_damage
            checked_bytes += sum(task.chunks["size"].to_pylist())
            row_count += sum(task.chunks["rows"].to_pylist())
            chunk_count += len(task.chunks)
            progress = Progress(checked_bytes, total_bytes, row_count, chunk_count, total_chunk_count)
            observer.report_progress(progress)
    causes = executor.map_unordered(check_hash_file, hash_file_sources, store, work_nbytes=total_bytes)
    for file_id, cause in causes:
        if cause:
            damage += [Damage(get_hash_file_name(file_id), cause, url) for url in hash_file_sources[file_id]]
    damage.sort(key=lambda entry: (entry.source or "", entry.file))
    return VerifyReport(store.url, root.version, total_chunk_count, root.row_count, total_bytes, damage)


def _check_count_files(store: Store, repair: bool, observer: Observer) -> None:
    """A corrupt count file is not damage: loaders ignore it, and count the same rows by a scan."""
    names = find_corrupt_count_files(store)
    kept_names = store.delete(names) if repair else names
    for name in names:
        outcome = "Loaders ignore it" if name in kept_names else "It was deleted"
        observer.warn(f"{name} does not match its checksum. {outcome}. Call dataset.prepare() again.")


def _collect_damaged_sources(damage: list[Damage]) -> set[str]:
    urls = set()
    for entry in damage:
        if entry.source is not None:
            urls.add(entry.source)
        elif entry.file.startswith("hashes/"):
            raise CorruptionError(
                f"{entry.file} records which values were deleted, and cannot be rebuilt from the sources. "
                "Restore it from a copy."
            )
        else:
            raise CorruptionError(
                f"{entry.file} is a manifest, which lists the sources and cannot be rebuilt from them. "
                "Restore it from a copy, or ingest the sources into a new dataset."
            )
    return urls


@dataclass(frozen=True)
class _CheckTask:
    """The manifest rows for one task. They stay in Arrow until a worker needs them: there can be millions."""

    chunks: pa.RecordBatch

    def __str__(self) -> str:
        return ", ".join(map(get_chunk_path, self.chunks["id"].to_pylist()))

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the rows, because pickling a slice serialises its whole table."""
        return _CheckTask, (pa.concat_batches([self.chunks]),)


def _iter_tasks(chunks: pa.Table) -> Iterator[_CheckTask]:
    for batch in chunks.drop_columns("statistics").to_batches():
        for indices in group_by_size(batch["size"].to_pylist(), CHUNK_BYTES, _MAX_CHUNKS_PER_TASK):
            yield _CheckTask(batch[indices.start : indices.stop])


def _run_task(task: _CheckTask, store: Store) -> list[Damage]:
    return check_chunks(store, task.chunks.to_pylist())
