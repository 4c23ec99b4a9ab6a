"""Quarantine files, which hold rejected rows with their raw bytes.

A version references the quarantine files of its sources. Rejected shards and the rejects of a failed run
belong to no version, so JSON *index files* list them. Each run replaces the entries of its own sources.
"""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.errors import NotFoundError
from shardmill.format.manifest import create_corruption_error, read_manifest
from shardmill.format.root import Root
from shardmill.sizes import MiB
from shardmill.storage.store import Store
from shardmill.storage.urls import redact_url

REJECTS_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "position": pa.int64(),
        "reason": pa.string(),
        "detail": pa.string(),
        "raw": pa.large_binary(),
    }
)

_FILE_BYTES = 16 * MiB
_ROW_OVERHEAD_BYTES = 400
_INDEX_NAME_PATTERN = re.compile(r"rejects/[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class Reject:
    """A row that is quarantined instead of being added to the dataset.

    Attributes:
        position: Its position in its shard.
        reason: Identical for all rows with this type of violation, so that rejects can be grouped by it.
        detail: The invalid value and the fix.
        raw: The row's original bytes.
    """

    position: int
    reason: str
    detail: str
    raw: bytes


class UnpublishedRejects(msgspec.Struct, frozen=True):
    """An index file's entry for one source.

    Attributes:
        source: The shard's URL.
        failure: Why the complete shard was rejected, if it was.
        quarantine_files: The files that hold its rejected rows.
    """

    source: str
    failure: str | None = None
    quarantine_files: tuple[str, ...] = msgspec.field(default=(), name="quarantine")


class QuarantineWriter:
    """Writes one source's rejected rows, in files of bounded size so that few are in memory.

    Args:
        store: The dataset's store.
        source: The shard's URL.

    Attributes:
        file_names: The files written so far.
        reason_counts: The number of rejects for each reason.
    """

    def __init__(self, store: Store, source: str) -> None:
        self.file_names: list[str] = []
        self.reason_counts = Counter[str]()
        self._store = store
        self._source = source
        self._buffer: list[Reject] = []
        self._buffer_nbytes = 0

    def write(self, rejects: Iterable[Reject]) -> None:
        """Buffer rejects, and flush whenever the buffer is full.

        Args:
            rejects: The rejected rows, in source order.
        """
        for reject in rejects:
            self._buffer.append(reject)
            self.reason_counts[escape_surrogates(reject.reason)] += 1
            self._buffer_nbytes += len(reject.raw) + _ROW_OVERHEAD_BYTES
            if self._buffer_nbytes >= _FILE_BYTES:
                self.flush()

    def flush(self) -> None:
        """Write the buffered rejects, if there are any, to a new file."""
        if not self._buffer:
            return
        columns = {
            "source": [self._source] * len(self._buffer),
            "position": [reject.position for reject in self._buffer],
            "reason": [escape_surrogates(reject.reason) for reject in self._buffer],
            "detail": [escape_surrogates(reject.detail) for reject in self._buffer],
            "raw": [reject.raw for reject in self._buffer],
        }
        self.file_names.append(write_quarantine(self._store, pa.table(columns, schema=REJECTS_SCHEMA)))
        self._buffer = []
        self._buffer_nbytes = 0


def write_quarantine(store: Store, table: pa.Table) -> str:
    """Write a new quarantine file.

    Args:
        store: The dataset's store.
        table: Rows with `REJECTS_SCHEMA`.

    Returns:
        The file's name.
    """
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, REJECTS_SCHEMA, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    name = f"rejects/{uuid.uuid4().hex}.arrow"
    store.write(name, [sink.getvalue()])
    return name


def read_quarantine(store: Store, name: str) -> pa.Table:
    """Return the rows of a quarantine file.

    Args:
        store: The dataset's store.
        name: The file's name.

    Raises:
        CorruptionError: If the file is missing or corrupt.
    """
    table = _try_read_quarantine(store, name)
    if table is None:
        raise create_corruption_error(store, name, "is missing")
    return table


def escape_surrogates(message: str) -> str:
    """Return a string that UTF-8 can encode.

    Args:
        message: Text that may quote lone surrogates, which become backslash escapes.
    """
    return message.encode(errors="backslashreplace").decode()


def update_unpublished_rejects(
    store: Store, entries: Sequence[UnpublishedRejects], covers: Callable[[str], bool]
) -> None:
    """Replace the index entries of a run's sources.

    Args:
        store: The dataset's store.
        entries: The new entries.
        covers: Returns whether the run covers the source with a redacted URL. Other sources' entries stay.
    """
    index_files = _read_index_files(store)
    old_entries = [entry for file_entries in index_files.values() for entry in file_entries]
    retained_entries = [entry for entry in old_entries if not covers(redact_url(entry.source))]
    new_entries = list(dict.fromkeys([*retained_entries, *entries]))
    if new_entries == old_entries:
        return
    if new_entries:
        store.write(f"rejects/{uuid.uuid4().hex}.json", [msgspec.json.encode(new_entries)])
    store.delete(index_files)


def read_rejected_shards(store: Store) -> dict[str, str]:
    """Return the cause for each shard that the last run to cover it rejected, by redacted URL.

    Args:
        store: The dataset's store.
    """
    return {redact_url(entry.source): entry.failure for entry in _read_index_entries(store) if entry.failure}


def read_rejects(store: Store, root: Root | None) -> Iterator[dict[str, Any]]:
    """Read the unpublished rejects, and those of a version.

    Args:
        store: The dataset's store.
        root: The version, or None if there is none yet.

    Yields:
        For each reject, the columns of `REJECTS_SCHEMA`, and `published`: whether its source is in the
        version. A rejected shard has no position and no raw bytes.

    Raises:
        CorruptionError: If a quarantine file is corrupt, or one of the version's is missing.
    """
    for table, is_published in _iter_tables(store, root):
        for batch in table.to_batches(4096):
            for row in batch.to_pylist():
                yield row | {"source": redact_url(row["source"]), "published": is_published}


def count_rejects(store: Store, root: Root | None) -> dict[str, int]:
    """Return the number of rows of `read_rejects` for each reason, most frequent first.

    Args:
        store: The dataset's store.
        root: The version, or None if there is none yet.
    """
    counts = Counter[str]()
    for table, _ in _iter_tables(store, root):
        counts.update(table["reason"].to_pylist())
    return dict(counts.most_common())


def _read_index_files(store: Store) -> dict[str, list[UnpublishedRejects]]:
    entries_by_name = {}
    for name in store.list("rejects"):
        if _INDEX_NAME_PATTERN.fullmatch(name):
            with suppress(NotFoundError, msgspec.DecodeError):  # The next run records its rejects again.
                entries_by_name[name] = msgspec.json.decode(store.read(name), type=list[UnpublishedRejects])
    return entries_by_name


def _read_index_entries(store: Store) -> Iterable[UnpublishedRejects]:
    """Return one entry for each source."""
    index_files = _read_index_files(store)
    return {entry.source: entry for entries in index_files.values() for entry in entries}.values()


def _iter_tables(store: Store, root: Root | None) -> Iterator[tuple[pa.Table, bool]]:
    """Yield each table of rejects, and whether it is published."""
    published_names = []
    for segment in root.segments if root else []:
        for names in read_manifest(store, segment, "sources", ["quarantine"])["quarantine"].to_pylist():
            published_names += names
    published_name_set = set(published_names)
    for entry in _read_index_entries(store):
        if entry.failure:
            row = {"source": entry.source, "reason": entry.failure, "detail": ""}
            yield pa.Table.from_pylist([row], REJECTS_SCHEMA), False
        for name in entry.quarantine_files:
            if name in published_name_set:
                continue
            table = _try_read_quarantine(store, name)
            if table is not None:  # Garbage collection may have deleted it.
                yield table, False
    for name in published_names:
        yield read_quarantine(store, name), True


def _try_read_quarantine(store: Store, name: str) -> pa.Table | None:
    try:
        table = pa.ipc.open_file(store.read(name)).read_all()
        table.validate(full=True)
    except NotFoundError:
        return None
    except pa.ArrowException, OSError:
        raise create_corruption_error(store, name, "cannot be read") from None
    return table
