"""Checkpoints record conversions that are not yet published, so that a later run can reuse them.

A worker writes a checkpoint after the chunks that it references. A file in `receipts/` holds the checkpoints
of several small shards: an Arrow table of their chunks, with the checkpoints as JSON in its metadata.
"""

import re
import sys
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec
import pyarrow as pa

from shardmill.discover.dependencies import refresh_dependencies
from shardmill.discover.shard import Shard
from shardmill.errors import NotFoundError
from shardmill.format.block import compute_checksum
from shardmill.format.chunk import get_chunk_path, get_outline_path
from shardmill.format.manifest import CHUNK_TABLE_SCHEMA
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry, read_chunk_table
from shardmill.table.chunk_spool import ChunkSpool
from shardmill.table.records import ShardRecord
from shardmill.threads import map_concurrently

_ShardIdentity = tuple[str, int | None, str, str, str | None, bytes]
_MAX_PENDING_READS = 256
_FILE_NAME_PATTERN = re.compile(r"receipts/[0-9a-f]{32}\.arrow")


class CheckpointConditions(msgspec.Struct, frozen=True):
    """The conditions of a conversion, which determine whether a later run can reuse it.

    Attributes:
        format: The converting release's dataset format. Another release may read a shard differently.
        settings_fingerprint: The fingerprint of the run's settings.
        compression: The `compression` setting.
        schema_digest: A digest of the dataset's columns and of `allow`, which determine the rejected rows.
        start_time: The time on the store's clock before anything was written.
        uses_second_engine: Whether token ids may have come from an engine other than `tokenizers`.
    """

    format: int
    settings_fingerprint: str = msgspec.field(name="settings")
    compression: str
    schema_digest: str = msgspec.field(name="guard")
    start_time: float = msgspec.field(name="started")
    uses_second_engine: bool = msgspec.field(default=False, name="second_engine")


class ConversionCheckpoint(msgspec.Struct, frozen=True):
    """The record of one finished job.

    Attributes:
        record: The shard's record, with the counts and the hash of this job alone.
        conditions: None if the shard was only hashed.
        row_groups: The start and stop of the row groups that were read, or None for a complete shard.
        chunk_count: The number of chunks that the job wrote.
        seen_columns: The names of the columns that occurred.
        reason_counts: The number of rejected rows for each reason.
        reject_examples: Messages for the first rejected rows.
        skipped_count: The number of tar members that belong to no sample.
        skipped_examples: The first of those members.
        failure: Why the complete shard is rejected. Later runs do not reuse a failure.
        is_stopped: Whether the failure is that `max_rejected_rows` was exceeded. The counts are then partial.
    """

    record: ShardRecord
    conditions: CheckpointConditions | None = msgspec.field(default=None, name="terms")
    row_groups: tuple[int, int] | None = None
    chunk_count: int = msgspec.field(default=0, name="chunks")
    seen_columns: frozenset[str] = msgspec.field(default=frozenset(), name="seen")
    reason_counts: dict[str, int] = msgspec.field(default={}, name="reasons")
    reject_examples: tuple[str, ...] = msgspec.field(default=(), name="examples")
    skipped_count: int = msgspec.field(default=0, name="skipped")
    skipped_examples: tuple[str, ...] = ()
    failure: str | None = None
    is_stopped: bool = False


@dataclass(frozen=True, slots=True)
class ConversionResult:
    """The output of one job.

    Attributes:
        checkpoint: Its counts and conditions.
        chunks: Its chunks, in row order.
    """

    checkpoint: ConversionCheckpoint
    chunks: tuple[ChunkEntry, ...] = ()


def create_empty_record(shard: Shard) -> ShardRecord:
    """Return a record that has a shard's identity, but no counts and no hash.

    Args:
        shard: The shard as it is listed now.
    """
    return ShardRecord(
        shard.url,
        shard.file.size,
        shard.file.change_token,
        partition=shard.partition,
        format=shard.format,
        csv_schema=shard.csv_schema,
    )


def write_checkpoints(store: Store, results: Sequence[ConversionResult]) -> tuple[str, bytes]:
    """Write one new checkpoint file.

    Args:
        store: The dataset's store.
        results: At least one result.

    Returns:
        The file's name and content.
    """
    chunks = read_chunk_table([chunk for result in results for chunk in result.chunks])
    checkpoints_json = msgspec.json.encode([result.checkpoint for result in results])
    metadata = {"receipts": checkpoints_json, "checksum": _compute_file_checksum(checkpoints_json, chunks)}
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, chunks.schema.with_metadata(metadata)) as writer:
        writer.write_table(chunks)
    name = f"receipts/{uuid.uuid4().hex}.arrow"
    data = sink.getvalue().to_pybytes()
    store.write(name, [data])
    return name, data


def _decode_file(data: bytes) -> tuple[list[ConversionCheckpoint], pa.Table]:
    table = pa.ipc.open_file(data).read_all()
    table.validate(full=True)
    metadata = table.schema.metadata
    chunks = table.replace_schema_metadata()
    checkpoints_json = metadata[b"receipts"]
    if chunks.schema != CHUNK_TABLE_SCHEMA:
        raise ValueError("The checkpoint file has an unexpected schema.")
    if metadata[b"checksum"] != _compute_file_checksum(checkpoints_json, chunks):
        raise ValueError("The checkpoint file does not match its checksum.")
    return msgspec.json.decode(checkpoints_json, type=list[ConversionCheckpoint]), chunks


def _compute_file_checksum(checkpoints_json: bytes, chunks: pa.Table) -> bytes:
    serialized_batches = [batch.serialize() for batch in chunks.to_batches()]
    return b"%016x" % compute_checksum(b"".join([checkpoints_json, *serialized_batches]))


class CheckpointIndex:
    """The results that are known to a run: those loaded from the dataset, and its own.

    The manifest rows of their chunks are spooled, so the memory follows the number of shards and chunks only.

    Args:
        store: The dataset's store.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._spool = ChunkSpool()
        self._shared_values: dict[Any, Any] = {}
        self._urls_by_file: dict[str, list[str]] = {}
        self._results_by_url: dict[str, tuple[ConversionResult, ...]] = {}

    def load_files(self) -> None:
        """Add the reusable results of the store's checkpoint files that are not yet loaded."""
        names = [
            name
            for name in self._store.list("receipts")
            if _FILE_NAME_PATTERN.fullmatch(name) and name not in self._urls_by_file
        ]
        file_results = map_concurrently(self._read_file, names, max_pending=_MAX_PENDING_READS)
        for name, results in zip(names, file_results, strict=True):
            self._urls_by_file[name] = [result.checkpoint.record.url for result in results]
            # Without a change token, a modification of the shard would go undetected.
            self.add_results(
                result
                for result in results
                if not result.checkpoint.failure and result.checkpoint.record.change_token
            )

    def add_file(self, name: str, data: bytes) -> list[ConversionResult]:
        """Add the results of a file from `write_checkpoints`.

        Args:
            name: The file's name.
            data: Its content.

        Returns:
            Those results.
        """
        results = self._create_results(*_decode_file(data))
        self._urls_by_file[name] = [result.checkpoint.record.url for result in results]
        self.add_results(results)
        return results

    def add_results(self, results: Iterable[ConversionResult]) -> None:
        """Add results to the index, without writing them.

        Args:
            results: They take precedence over earlier ones.
        """
        for result in results:
            url = result.checkpoint.record.url
            self._results_by_url[url] = (result, *self._results_by_url.get(url, ()))

    def get_results(self, shard: Shard) -> list[ConversionResult]:
        """Return the results for a shard, most recently added first.

        Args:
            shard: Results for another size or change token do not match it.
        """
        identity = _get_identity(create_empty_record(shard))
        results = self._results_by_url.get(shard.url, ())
        return [result for result in results if _get_identity(result.checkpoint.record) == identity]

    def get_content_hash(self, shard: Shard) -> str | None:
        """Return a shard's hash, or None if no successful job has read all of it.

        Args:
            shard: The shard as it is listed now.
        """
        for result in self.get_results(shard):
            if not result.checkpoint.row_groups and not result.checkpoint.failure:
                return result.checkpoint.record.content_hash
        return None

    def drop_incomplete(self, shards: Iterable[Shard]) -> None:
        """Remove the results whose files were deleted, or whose dependencies have changed.

        Args:
            shards: The shards whose results to check.
        """

        def select_reusable(shard: Shard) -> tuple[ConversionResult, ...]:
            incomplete_results = [
                result
                for result in self.get_results(shard)
                if not self._has_all_files(result)
                or refresh_dependencies(shard.file, result.checkpoint.record.dependencies) is None
            ]
            results = self._results_by_url[shard.url]
            return tuple(result for result in results if result not in incomplete_results)

        known_shards = [shard for shard in shards if shard.url in self._results_by_url]
        reusable_results = map_concurrently(select_reusable, known_shards, max_pending=_MAX_PENDING_READS)
        for shard, results in zip(known_shards, reusable_results, strict=True):
            self._results_by_url[shard.url] = results

    def delete_published(self, is_published: Callable[[str], bool]) -> None:
        """Delete the checkpoint files that cover only published shards.

        Args:
            is_published: Returns whether the shard with a URL is published.
        """
        names = [name for name, urls in self._urls_by_file.items() if all(map(is_published, urls))]
        self._store.delete(names)

    def _has_all_files(self, result: ConversionResult) -> bool:
        names = [
            *(get_chunk_path(chunk.id) for chunk in result.chunks),
            *(get_outline_path(chunk.id) for chunk in result.chunks if chunk.has_outline),
            *result.checkpoint.record.quarantine_files,
        ]
        try:
            return all(map(self._store.stat, names))
        except NotFoundError:
            return False

    def _read_file(self, name: str) -> list[ConversionResult]:
        try:
            checkpoints, chunks = _decode_file(self._store.read(name))
        except NotFoundError, pa.ArrowException, KeyError, OSError, TypeError, ValueError:
            return []  # Another run has deleted it, or it is corrupt. At worst its jobs run again.
        return self._create_results(checkpoints, chunks)

    def _create_results(
        self, checkpoints: Sequence[ConversionCheckpoint], chunks: pa.Table
    ) -> list[ConversionResult]:
        entries = iter(self._spool.add_chunks(chunks))
        return [
            ConversionResult(self._share_values(checkpoint), tuple(islice(entries, checkpoint.chunk_count)))
            for checkpoint in checkpoints
        ]

    def _share_values(self, checkpoint: ConversionCheckpoint) -> ConversionCheckpoint:
        """Keep one copy of the values that most shards have in common, which outweigh all others."""

        def get_shared_values(struct: msgspec.Struct, *names: str) -> dict[str, Any]:
            values = {name: getattr(struct, name) for name in names}
            return {name: self._shared_values.setdefault(value, value) for name, value in values.items()}

        record_values = get_shared_values(checkpoint.record, "fields", "format", "partition", "csv_schema")
        record = msgspec.structs.replace(
            checkpoint.record, url=sys.intern(checkpoint.record.url), **record_values
        )
        checkpoint_values = get_shared_values(checkpoint, "conditions", "seen_columns")
        return msgspec.structs.replace(checkpoint, record=record, **checkpoint_values)


def _get_identity(record: ShardRecord) -> _ShardIdentity:
    return record.url, record.size, record.change_token, record.partition, record.format, record.csv_schema
