"""The code that workers run: read shards, check their rows, and write chunks and checkpoints.

Every file gets a unique name, so a task may safely run twice, or be killed at any point.
"""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.discover.dependencies import encode_dependencies
from shardmill.discover.formats import get_format
from shardmill.discover.parallel_shards import SIGNATURE_ROW_COUNT, ShardSignature, compute_signature
from shardmill.discover.shard import Shard
from shardmill.errors import BadShardError, ChangedError, SchemaError, StorageError, UsageError
from shardmill.format.columns import Columns
from shardmill.sizes import MiB
from shardmill.storage.listing import validate_unchanged
from shardmill.storage.store import Store
from shardmill.storage.urls import is_local
from shardmill.table.chunk_entries import list_chunk_entries
from shardmill.table.rejects import QuarantineWriter, escape_surrogates
from shardmill.tasks.config.settings import Settings
from shardmill.tasks.conversion.batch_processor import BatchProcessor, ProcessedRows
from shardmill.tasks.conversion.checkpoints import (
    CheckpointConditions,
    ConversionCheckpoint,
    ConversionResult,
    create_empty_record,
    write_checkpoints,
)
from shardmill.tasks.conversion.chunk_writer import ChunkWriter
from shardmill.tasks.conversion.parallel_processor import ParallelProcessor
from shardmill.tasks.executors.executor import get_worker_core_count, report_progress
from shardmill.tasks.readers import media_files
from shardmill.tasks.readers.base import Span
from shardmill.tasks.readers.reading import compute_content_hash, read_shard
from shardmill.tasks.readers.rows import Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.transforms.fingerprint import compute_fingerprint
from shardmill.tasks.transforms.tokens.files import Downloads, register_downloads
from shardmill.threads import map_concurrently

MAX_EXAMPLE_COUNT = 5

_REPORT_SECONDS = 0.2
_CHECKPOINT_SECONDS = 1.0
"""A crash loses at most this much finished work. A file for each tiny shard would double the writes."""

type _ReadLock = AbstractContextManager[object]


@dataclass(frozen=True, slots=True)
class ConversionJob:
    """The unit of conversion and of checkpointing.

    Attributes:
        shard: The shard to read.
        span: The part of it to read, or None for all of it.
    """

    shard: Shard
    span: Span | None = None

    @property
    def row_groups(self) -> tuple[int, int] | None:
        """The start and stop of the span's row groups."""
        return self.span and (self.span.row_groups.start, self.span.row_groups.stop)

    @property
    def size(self) -> int | None:
        """The stored size in bytes, if it is known."""
        return self.span.stop - self.span.start if self.span else self.shard.file.size

    def __str__(self) -> str:
        return self.shard.url


@dataclass(frozen=True)
class ConversionContext:
    """The inputs that all jobs of a run share.

    Attributes:
        store: The dataset's store.
        settings: The run's settings.
        existing_columns: The columns that new rows must be compatible with, if the dataset has rows.
        flat_tensors: Whether the dataset stores tensors as flat lists.
        conditions: Recorded in each checkpoint.
        downloads: The tokenizer files that the client has downloaded.
    """

    store: Store
    settings: Settings
    existing_columns: Columns | None
    flat_tensors: bool
    conditions: CheckpointConditions
    downloads: Downloads

    @property
    def runs_user_code(self) -> bool:
        """Whether a custom reader, a transform or a tokenizer is configured."""
        return self.settings.calls_user_function or bool(self.settings.tokenize)

    @property
    def may_be_slow(self) -> bool:
        """Whether a small input can take long, because of user code or media decoding."""
        has_media_rule = any(rule.media_type for rule in self.settings.columns.values())
        return self.runs_user_code or bool(self.settings.resize) or has_media_rule


def convert_group(jobs: Sequence[ConversionJob], context: ConversionContext) -> list[tuple[str, bytes]]:
    """Convert a group of jobs. A bad shard gets a checkpoint with a `failure`.

    Args:
        jobs: The jobs of one task.
        context: The run's shared inputs.

    Returns:
        The name and content of each checkpoint file that was written.

    Raises:
        UsageError: If this worker loads another reader, transform or tokenizer than the client did.
        StorageError: If a source cannot be read, or the dataset cannot be written.
    """
    register_downloads(context.downloads)
    if compute_fingerprint(context.settings) != context.conditions.settings_fingerprint:
        raise UsageError(
            f"The reader, transform or tokenizer that a worker loads from {os.getcwd()} is not the one "
            "that the run began with. Give every worker the same code and files, and run again."
        )
    checkpoint_files: list[tuple[str, bytes]] = []
    unsaved_results: list[ConversionResult] = []
    last_save_time = time.monotonic()

    def save_results() -> None:
        results = unsaved_results.copy()
        unsaved_results.clear()  # First, so that a failed write is not repeated below.
        checkpoint_files.append(write_checkpoints(context.store, results))

    try:
        for result in _convert_concurrently(jobs, context):
            unsaved_results.append(result)
            if context.runs_user_code or time.monotonic() - last_save_time > _CHECKPOINT_SECONDS:
                last_save_time = time.monotonic()
                save_results()
    finally:
        if unsaved_results:
            save_results()
    return checkpoint_files


def hash_group(jobs: Sequence[ConversionJob]) -> dict[str, str]:
    """Return the content hash of each readable shard, by URL. Conversion reports the others.

    Args:
        jobs: Jobs for complete shards.
    """
    hashes = {}
    for job in jobs:
        with suppress(BadShardError):
            with _reject_on_change(job.shard):
                content_hash = compute_content_hash(job.shard)
            hashes[job.shard.url] = content_hash
    return hashes


def create_failed_result(
    job: ConversionJob, conditions: CheckpointConditions, cause: str
) -> ConversionResult:
    """Return a result that rejects a shard.

    Args:
        job: The job that failed.
        conditions: The run's conditions.
        cause: The message for the report.
    """
    record = create_empty_record(job.shard)
    checkpoint = ConversionCheckpoint(record, conditions, job.row_groups, failure=escape_surrogates(cause))
    return ConversionResult(checkpoint)


@contextmanager
def _reject_on_change(shard: Shard) -> Iterator[None]:
    """Raise `BadShardError` if the shard's file changes during the block.

    A file that is still being written looks truncated, or makes a request fail, and only its current metadata
    shows that. Any other `StorageError` ends the run, since it does not indicate a bad shard.
    """
    try:
        yield
    except BadShardError, SchemaError, StorageError:
        _validate_shard_unchanged(shard)
        raise
    _validate_shard_unchanged(shard)


def _validate_shard_unchanged(shard: Shard) -> None:
    if shard.samples or shard.table_entry:  # Their readers check each file themselves.
        return
    try:
        validate_unchanged(shard.file)
    except ChangedError:
        raise BadShardError("it changed while it was being read. Run again once it is complete.") from None


def _convert_concurrently(
    jobs: Sequence[ConversionJob], context: ConversionContext
) -> Iterator[ConversionResult]:
    """Use threads, so that one job is read while others wait for their chunks to be stored."""
    thread_count = 2
    read_lock: _ReadLock = nullcontext()
    if context.runs_user_code or len(jobs) == 1:  # A user's function may not be thread-safe.
        thread_count = 1
    elif all((job.size or 0) <= MiB for job in jobs):  # Latency dominates these.
        thread_count = 8
    elif all(is_local(job.shard.url) for job in jobs):
        # Jobs that read concurrently would also finish together, and all wait for the disk at once.
        thread_count = 3
        read_lock = threading.Lock()
    convert = partial(_convert_or_reject, context=context, progress=_TaskProgress(), read_lock=read_lock)
    return map_concurrently(convert, jobs, thread_count)


def _convert_or_reject(
    job: ConversionJob, context: ConversionContext, progress: _TaskProgress, read_lock: _ReadLock
) -> ConversionResult:
    try:
        with _reject_on_change(job.shard):
            return _convert_job(job, context, progress, read_lock)
    except (BadShardError, SchemaError) as error:
        return create_failed_result(job, context.conditions, str(error))
    except MemoryError:
        return create_failed_result(job, context.conditions, "its worker ran out of memory. Lower `workers`.")
    except Exception as error:
        error.add_note(f"While converting {job}")
        raise


def _convert_job(
    job: ConversionJob, context: ConversionContext, progress: _TaskProgress, read_lock: _ReadLock
) -> ConversionResult:
    shard = job.shard
    shard_bytes = ShardBytes(shard, job.span and job.span.row_groups, progress.add_bytes)
    processor = _create_batch_processor(context)
    read_options = replace(
        processor.read_options, key_split=context.settings.key_split, thread_count=get_worker_core_count()
    )
    builder = _ResultBuilder(job, context)
    with ChunkWriter(context.store, shard.url, context.settings.compression) as writer:
        with (
            read_lock,
            closing(read_shard(shard_bytes, read_options)) as row_stream,
            closing(processor.iter_steps(row_stream)) as steps,
        ):
            for rows, get_outcome in steps:
                builder.add_source_rows(rows)
                processed = get_outcome()
                for batch in processed.batches:
                    writer.write(batch)
                builder.add_processed_rows(processed)
                progress.add_rows(processed.read_count)
                if processed.is_stopped:
                    break
        chunks = writer.finish()
    return builder.finish(shard_bytes, chunks, frozenset(processor.seen_names))


def _create_batch_processor(context: ConversionContext) -> ParallelProcessor:
    limit = context.settings.max_rejected_rows
    # A percentage of the run's rows cannot be evaluated until all of them are read.
    max_rejected_rows = limit if isinstance(limit, int) else math.inf
    create_processor = partial(
        BatchProcessor,
        context.settings,
        context.existing_columns,
        context.flat_tensors,
        context.conditions.uses_second_engine,
        max_rejected_rows,
    )
    return ParallelProcessor(create_processor, context.settings, context.conditions.settings_fingerprint)


class _ResultBuilder:
    """Accumulates the counts and examples for a job's checkpoint, and quarantines its rejected rows."""

    def __init__(self, job: ConversionJob, context: ConversionContext) -> None:
        self._job = job
        self._conditions = context.conditions
        self._quarantine = QuarantineWriter(context.store, job.shard.url)
        self._signature: ShardSignature | None = None
        self._read_count = self._dropped_count = self._added_count = self._skipped_count = 0
        self._is_stopped = False
        self._reject_examples: list[str] = []
        self._skipped_examples: list[str] = []

    def add_source_rows(self, rows: Rows) -> None:
        if self._signature is None:
            first_rows = rows.to_dicts(0, SIGNATURE_ROW_COUNT)
            if first_rows:
                self._signature = compute_signature(*first_rows)
        self._skipped_count += len(rows.skipped_members)
        self._skipped_examples += rows.skipped_members[: MAX_EXAMPLE_COUNT - len(self._skipped_examples)]

    def add_processed_rows(self, processed: ProcessedRows) -> None:
        shard = self._job.shard
        rejects = media_files.add_urls_to_rejects(shard, processed.rejects)
        self._quarantine.write(rejects)
        self._read_count += processed.read_count
        self._dropped_count += processed.dropped_count
        self._added_count += processed.added_count
        self._is_stopped |= processed.is_stopped
        for reject in rejects[: MAX_EXAMPLE_COUNT - len(self._reject_examples)]:
            unit = get_format(shard.format).position_unit
            example = f"{shard.url}, {unit} {reject.position:,}: {reject.detail}"
            self._reject_examples.append(escape_surrogates(example))

    def finish(
        self, shard_bytes: ShardBytes, chunks: pa.Table, seen_columns: frozenset[str]
    ) -> ConversionResult:
        self._quarantine.flush()
        first_key, fields = self._signature or ShardSignature()
        record = msgspec.structs.replace(
            create_empty_record(self._job.shard),
            content_hash="0" if self._is_stopped else shard_bytes.content_hash,
            read_count=self._read_count,
            row_count=pc.sum(chunks["rows"], min_count=0).as_py(),
            rejected_count=self._quarantine.reason_counts.total(),
            dropped_count=self._dropped_count,
            added_count=self._added_count,
            quarantine_files=tuple(self._quarantine.file_names),
            first_key=first_key,
            fields=fields,
            samples=media_files.encode_sample_records(shard_bytes),
            dependencies=encode_dependencies(shard_bytes.dependencies.values()),
        )
        checkpoint = ConversionCheckpoint(
            record,
            self._conditions,
            self._job.row_groups,
            chunk_count=len(chunks),
            seen_columns=seen_columns,
            reason_counts=dict(self._quarantine.reason_counts),
            reject_examples=tuple(self._reject_examples),
            skipped_count=self._skipped_count,
            skipped_examples=tuple(self._skipped_examples),
            failure="it has more rejected rows than max_rejected_rows allows" if self._is_stopped else None,
            is_stopped=self._is_stopped,
        )
        return ConversionResult(checkpoint, tuple(list_chunk_entries(chunks)))


class _TaskProgress:
    """Reports the bytes and rows that this task has read, at most once in `_REPORT_SECONDS`."""

    def __init__(self) -> None:
        self._nbytes = self._row_count = 0
        self._last_report_time = time.monotonic()

    def add_bytes(self, nbytes: int) -> None:
        self._nbytes += nbytes

    def add_rows(self, row_count: int) -> None:
        self._row_count += row_count
        if time.monotonic() - self._last_report_time > _REPORT_SECONDS:
            self._last_report_time = time.monotonic()
            report_progress((self._nbytes, self._row_count))
