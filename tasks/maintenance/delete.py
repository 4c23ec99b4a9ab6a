"""Delete rows by the values of a column. The values' hashes are stored, so that no later run adds them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from shardmill.errors import UsageError, format_suggestion
from shardmill.format.columns import Columns
from shardmill.format.root import Deletion, Root
from shardmill.format.root_lookup import find_root
from shardmill.format.types import format_type
from shardmill.phrases import format_count, format_list
from shardmill.sizes import GiB, format_size
from shardmill.storage.download import stream_file
from shardmill.storage.file import File, StorageOptions
from shardmill.storage.listing import stat_file
from shardmill.storage.store import Store
from shardmill.table.commit import commit_update, create_next_root
from shardmill.table.emptied_columns import remove_emptied_columns
from shardmill.table.hash_files import HashEntries, write_hashes
from shardmill.table.pending_version import PendingVersion
from shardmill.table.records import Catalog
from shardmill.table.segments import ChangeSet
from shardmill.tasks.dedup.deletions import clear_rejects, read_deleted_hashes
from shardmill.tasks.dedup.keys import encode_key, hash_keys, is_key_type, mask_members, sort_entries
from shardmill.tasks.dedup.row_finder import RowFinder
from shardmill.tasks.executors.executor import Executor
from shardmill.tasks.rewrite.masks import RowMasks
from shardmill.tasks.rewrite.rewriter import ChunkRewriter
from shardmill.tasks.rewrite.shard_groups import GroupRewrite, plan_group_rewrites
from shardmill.tasks.validation.fields import get_field_type, iter_field_names, resolve_field_path

MAX_VALUES = 5_000_000
MAX_FILE_BYTES = GiB
_INTEGER = re.compile(r"\s*[-+]?\d{1,30}\s*", re.ASCII)


@dataclass
class DeleteReport:
    """The result of a deletion.

    Attributes:
        dataset: The dataset's URL.
        column: The column whose values were matched.
        dry_run: Whether the rows were only counted.
        version: The dataset's newest version when the deletion ended.
        published: Whether the deletion committed that version.
        rows: The number of remaining rows.
        rows_deleted: The number of deleted rows.
        chunks_rewritten: The number of chunks that contained one.
        rejects_cleared: The number of rejected rows whose raw bytes were erased.
        values: The number of distinct values.
        values_deleted_before: How many of them an earlier deletion had.
        values_unmatched: How many of the others no row has. They are stored too.
        tags_with_deleted_rows: The tags of earlier versions, which gc retains.
    """

    dataset: str
    column: str
    dry_run: bool
    version: int
    published: bool = False
    rows: int = 0
    rows_deleted: int = 0
    chunks_rewritten: int = 0
    rejects_cleared: int = 0
    values: int = 0
    values_deleted_before: int = 0
    values_unmatched: int = 0
    tags_with_deleted_rows: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        """Format the report for a terminal or a log.

        Returns:
            The lines of text.
        """
        if self.values == self.values_deleted_before:
            return [f"Nothing was published: all of these values were deleted from {self.dataset} before."]
        chunks = format_count(self.chunks_rewritten, "chunk")
        rows = f"{format_count(self.rows_deleted, 'row')} in {chunks} of {self.dataset}"
        lines = [f"Would delete {rows}." if self.dry_run else f"Deleted {rows}, as version {self.version}."]
        if self.values_deleted_before:
            values = format_count(self.values, "value")
            lines.append(f"  Of {values}, {self.values_deleted_before:,} were deleted before.")
        if self.values_unmatched:
            lines.append(
                f'  No row has {self.values_unmatched:,} of the values as its "{self.column}". '
                "Later runs also drop rows with those values."
            )
        if self.rejects_cleared:
            lines.append(f"  Rejected rows that hold a value: {self.rejects_cleared:,}.")
        if self.rows_deleted:
            lines.append("  Earlier versions keep the rows until gc expires them.")
        if self.tags_with_deleted_rows:
            lines.append(f"  These tags keep them from gc: {format_list(self.tags_with_deleted_rows)}.")
        return lines


def read_values(access_url: str, options: StorageOptions | None = None) -> list[str]:
    """Read the values to delete from a text file.

    Args:
        access_url: The file's URL.
        options: Its fsspec options.

    Returns:
        The lines that are not blank.

    Raises:
        UsageError: If the file is not UTF-8, or as soon as it exceeds `MAX_VALUES` or `MAX_FILE_BYTES`.
    """
    file = stat_file(access_url, options)
    _validate_file_size(file, file.size or 0)
    values: list[str] = []
    with closing(stream_file(file)) as byte_ranges:
        for line in _iter_lines(file, byte_ranges):
            if not line.strip():
                continue
            if len(values) == MAX_VALUES:
                raise UsageError(
                    f"{file.url} has more than {MAX_VALUES:,} values, the limit for one deletion. Split it."
                )
            values.append(line)
    return values


def _iter_lines(file: File, byte_ranges: Iterable[bytes]) -> Iterator[str]:
    """Decode the complete lines of each byte range. A CRLF also yields an empty line."""
    buffer = bytearray()
    offset = 0
    for byte_range in byte_ranges:
        buffer += byte_range
        _validate_file_size(file, offset + len(buffer))
        range_start = len(buffer) - len(byte_range)
        nbytes = max(buffer.rfind(b"\n", range_start), buffer.rfind(b"\r", range_start)) + 1
        if nbytes:
            yield from _decode_lines(file, buffer[:nbytes], offset)
            del buffer[:nbytes]
            offset += nbytes
    yield from _decode_lines(file, buffer, offset)


def _decode_lines(file: File, data: bytearray, offset: int) -> list[str]:
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{file.url} is not UTF-8, at byte {offset + error.start:,}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise UsageError(f"{file.url} has NUL bytes, as UTF-16 does. Save it as UTF-8.")
    if offset == 0:
        text = text.removeprefix("\N{BYTE ORDER MARK}")
    return text.replace("\r", "\n").split("\n")


def _validate_file_size(file: File, nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise UsageError(f"{file.url} is over the limit of {format_size(MAX_FILE_BYTES)}. Split it.")


def delete_rows(
    store: Store, column: str, values: list[str], executor: Executor, *, dry_run: bool = False
) -> DeleteReport:
    """Delete the rows that have one of `values`, and commit the result as a new version.

    Args:
        store: The dataset's store.
        column: The dotted name of a string or integer column.
        values: The values, as text.
        executor: Searches and rewrites the chunks.
        dry_run: Whether to count only.

    Returns:
        The report. Nothing is published if all values were deleted before.

    Raises:
        UsageError: If `column` or a value is invalid, or the number of values is not from 1 to `MAX_VALUES`.
    """
    newest_root = find_root(store)
    values = _normalize_values(column, _get_key_type(newest_root, column, store.url), values)
    operation = _DeleteOperation(store, column, values, executor, dry_run)
    reports: list[DeleteReport] = []

    def build_root(base_root: Root | None) -> Root | None:
        assert base_root is not None
        report, root = operation.apply(base_root)
        reports.append(report)
        return root

    root = build_root(newest_root) if dry_run else commit_update(store, build_root)
    report = reports[-1]
    if root:
        report.version = root.version
        report.published = True
    return report


class _DeleteOperation:
    """A deletion, which is applied again to the winner's version after a lost commit race."""

    def __init__(
        self, store: Store, column: str, values: list[str], executor: Executor, dry_run: bool
    ) -> None:
        self._store = store
        self._column = column
        self._values = values
        self._executor = executor
        self._dry_run = dry_run
        self._value_hashes = _hash_values(values)
        self._catalog = Catalog(store)
        self._rewriter = ChunkRewriter(store, executor)
        self._row_finder = RowFinder(store, executor)

    def apply(self, base_root: Root) -> tuple[DeleteReport, Root | None]:
        """Return the report, and the root to commit on `base_root`, if any."""
        new_hashes = self._value_hashes
        deleted_hashes = read_deleted_hashes(self._store, base_root.deletions)
        if self._column in deleted_hashes:
            new_hashes = new_hashes[~mask_members(new_hashes, deleted_hashes[self._column])]
        new_value_count = len(np.unique(new_hashes["row"]))
        report = DeleteReport(
            self._store.url,
            self._column,
            self._dry_run,
            base_root.version,
            rows=base_root.row_count,
            values=len(self._values),
            values_deleted_before=len(self._values) - new_value_count,
        )
        if not new_value_count:
            return report, None
        pending = PendingVersion(self._catalog, base_root, ChangeSet())
        matches, masks, rewrites = self._find_rows(pending, new_hashes)
        unmatched_indices = np.setdiff1d(
            new_hashes["row"], new_hashes["row"][mask_members(new_hashes, matches)]
        )
        _validate_no_padding(self._column, (self._values[index] for index in unmatched_indices))
        if not self._dry_run:
            self._rewriter.discard_expired(base_root)
            pending.put_shards(self._rewriter.write_groups(rewrites))
        report.rows -= len(matches)
        report.rows_deleted = len(matches)
        report.chunks_rewritten = len(masks)
        report.values_unmatched = len(unmatched_indices)
        report.tags_with_deleted_rows = sorted(base_root.tags)
        report.rejects_cleared = clear_rejects(
            pending, pending.base_records, {self._column: new_hashes}, self._executor, self._dry_run
        )
        if self._dry_run:
            return report, None
        if "unique" not in base_root.settings:
            _invalidate_hashes(pending)
        return report, create_next_root(
            base_root,
            "delete",
            {"column": self._column, "values": new_value_count, "rows_removed": len(matches)},
            columns=_compute_remaining_columns(base_root, pending, self._column).to_stored(),
            segments=pending.write_segments(),
            deletions=[*base_root.deletions, Deletion(self._column, write_hashes(self._store, new_hashes))],
            last_deletion=base_root.version + 1,
        )

    def _find_rows(
        self, pending: PendingVersion, value_hashes: HashEntries
    ) -> tuple[HashEntries, RowMasks, list[GroupRewrite]]:
        """Return the sorted entries of the matching rows, their masks, and the rewrites that drop them."""
        masks = RowMasks()
        match_parts = [value_hashes[:0]]
        rewrites: list[GroupRewrite] = []
        for groups in pending.iter_segment_groups():
            match_parts.append(self._row_finder.mark_matches(groups, self._column, value_hashes, masks))
            for group in groups:
                rewrites += plan_group_rewrites(group, deleted_masks=masks)
        return sort_entries(np.concatenate(match_parts)), masks, rewrites


def _invalidate_hashes(pending: PendingVersion) -> None:
    """Without `keep: first`, a shard's hashes must match its stored rows. The next run recomputes them."""
    for shard_key, shard in pending.changes.new_shards.items():
        if shard.record.row_count != pending.base_records[shard_key].row_count:
            record = msgspec.structs.replace(shard.record, hashed_column=None, hash_ranges=())
            pending.update_record(shard_key, record)


def _compute_remaining_columns(base_root: Root, pending: PendingVersion, key_column: str) -> Columns:
    """The settings of a scheduled run can name any column, so an emptied one only loses its type."""
    columns = Columns.from_stored(base_root.columns)
    key_names = [key_column, *(deletion.column for deletion in base_root.deletions)]
    return remove_emptied_columns(
        columns, columns, pending, list(iter_field_names(columns.schema)), key_names
    )


def _get_key_type(root: Root, column: str, url: str) -> pa.DataType:
    schema = Columns.from_stored(root.columns).schema
    data_type = get_field_type(schema, column)
    if resolve_field_path(column, schema.names) is None or data_type == pa.null():
        suggestion = format_suggestion(column, iter_field_names(schema))
        raise UsageError(f'{url} has no values in a column "{column}". {suggestion}')
    if not is_key_type(data_type):
        raise UsageError(f'"{column}" is {format_type(data_type)}. Rows are deleted by text or by integers.')
    return data_type


def _normalize_values(column: str, data_type: pa.DataType, values: list[str]) -> list[str]:
    """Return the distinct values, with integers in their canonical notation."""
    if not 0 < len(values) <= MAX_VALUES:
        raise UsageError(
            f"There are {len(values):,} values to delete. Pass from 1 to {MAX_VALUES:,} at a time."
        )
    if pa.types.is_integer(data_type):
        for value in values:
            if not _INTEGER.fullmatch(value):
                raise UsageError(
                    f'{value!r:.100} is not an integer, but "{column}" is. Put one integer on each line.'
                )
        values = [str(int(value)) for value in values]
    return list(dict.fromkeys(values))


def _validate_no_padding(column: str, unmatched_values: Iterable[str]) -> None:
    """Surrounding white space is probably a typo. Stripping it could irreversibly delete other rows."""
    for value in unmatched_values:
        if value != value.strip():
            raise UsageError(
                f"Nothing was deleted: {value!r:.100} has white space around it, and no row has that as its "
                f'"{column}". Remove the white space, or the line.'
            )


def _hash_values(values: list[str]) -> HashEntries:
    """Return sorted entries whose `row` indexes `values`.

    An integer is hashed both as text and as a number, because a rebuild can change the column's type.
    """
    integers = {
        index: int(value)
        for index, value in enumerate(values)
        if _INTEGER.fullmatch(value) and str(int(value)) == value
    }
    entries = hash_keys(map(encode_key, [*values, *integers.values()]))
    entries["row"] = [*range(len(values)), *integers]
    return sort_entries(entries)
