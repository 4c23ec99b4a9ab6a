"""Parquet shards, a few row groups at a time, in one pass over their bytes.

The footer divides a file into spans, one for each row group, that together cover every byte. A worker streams
its spans once: through the content hash, and into memory, where the Parquet decoder has random access.
"""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import override

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.discover.shard import Shard
from shardmill.format.parquet.file import ParquetFile
from shardmill.offsets import group_by_size
from shardmill.sizes import MiB
from shardmill.storage.backends.local import read_buffer
from shardmill.storage.download import get_file_size, read_range, supports_range_reads
from shardmill.storage.retry import run_with_retries
from shardmill.storage.seekable import SeekableFile
from shardmill.storage.urls import is_local
from shardmill.tasks.readers.base import FormatReader, Span
from shardmill.tasks.readers.rows import ReadOptions, Rows, wrap_batch
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.stream import ByteStream

SMALL_FILE_BYTES = 8 * MiB
"""Up to this size, a shard is fetched in one request."""
SPAN_GROUP_BYTES = 4 * MiB
"""Smaller row groups are decoded together."""
MAX_IN_MEMORY_BYTES = 128 * MiB
"""A larger row group is read from a file: the shard itself if it is local, and otherwise a temporary one."""


class ParquetReader(FormatReader):
    """Reads Parquet shards, and divides large ones at row group boundaries."""

    adds_partition_columns = True

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        yield from read_row_groups(shard_bytes, *open_file(shard_bytes))

    @override
    def hash_shard(self, shard_bytes: ShardBytes) -> None:
        source, parquet_file = open_file(shard_bytes)
        stream = _open_stream(shard_bytes, source, 0, source.size)
        deque(_hash_spans(shard_bytes, stream, _list_spans(parquet_file.metadata, source.size)), maxlen=0)

    @override
    def split_shard(self, shard: Shard, target_bytes: int) -> list[Span]:
        return split_shard(shard, target_bytes)


def split_shard(shard: Shard, target_bytes: int) -> list[Span]:
    """Divide a Parquet shard at row group boundaries.

    Args:
        shard: The shard.
        target_bytes: The approximate size of a span.

    Returns:
        Spans that cover the file, or none if its server ignores range requests.

    Raises:
        BadShardError: If the footer is invalid.
    """
    if not supports_range_reads(shard.file):
        return []
    with closing(ShardBytes(shard)) as shard_bytes:
        source, parquet_file = open_file(shard_bytes)
    spans = _list_spans(parquet_file.metadata, source.size)
    return [_merge_spans(group) for group in _group_spans(spans, target_bytes)]


def open_file(shard_bytes: ShardBytes) -> tuple[SeekableFile, ParquetFile]:
    """Read the footer of a Parquet shard, and all of a small one.

    Args:
        shard_bytes: The shard. Nothing is hashed yet.

    Returns:
        Random access to the bytes, and the parsed footer.

    Raises:
        BadShardError: If the footer is invalid.
    """
    shard = shard_bytes.shard
    size = get_file_size(shard.file)
    buffered_ranges = {0: pa.py_buffer(b"".join(shard_bytes.fetch()))} if size <= SMALL_FILE_BYTES else {}
    source = SeekableFile(size, partial(read_range, shard.file), buffered_ranges)
    return source, ParquetFile(source, shard.partitions)


def read_row_groups(
    shard_bytes: ShardBytes,
    source: SeekableFile,
    parquet_file: ParquetFile,
    convert: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None,
) -> Iterator[Rows]:
    """Hash and decode `shard_bytes.row_groups`, or all row groups.

    Args:
        shard_bytes: The shard.
        source: The first result of `open_file`.
        parquet_file: Its second result.
        convert: Passed to `ParquetFile.read_batches`. It receives int96 timestamps as microseconds.

    Yields:
        Consecutive batches.

    Raises:
        BadShardError: If a row group is invalid.
    """
    spans = _list_spans(parquet_file.metadata, source.size)
    if shard_bytes.row_groups:
        spans = [span for span in spans if span.row_groups[0] in shard_bytes.row_groups]
    total_span = _merge_spans(spans)
    position = 1 + sum(parquet_file.row_counts[: total_span.row_groups.start])
    stream = _open_stream(shard_bytes, source, total_span.start, total_span.stop)
    for group in _group_spans(spans, SPAN_GROUP_BYTES):
        span = _merge_spans(group)
        buffers = _hash_spans(shard_bytes, stream, group)
        with _buffer_span(source, span, buffers, is_local(shard_bytes.shard.url)) as buffered_source:
            if convert is None:
                parquet_file.choose_time_unit(buffered_source, span.row_groups)
            for batch in parquet_file.read_batches(buffered_source, span.row_groups, convert=convert):
                yield wrap_batch(batch, position)
                position += batch.num_rows


def _open_stream(shard_bytes: ShardBytes, source: SeekableFile, start: int, stop: int) -> ByteStream:
    if source.buffered_ranges:
        return ByteStream([source.buffered_ranges[0][start:stop]])
    return ByteStream(shard_bytes.fetch(start, stop))


@contextmanager
def _buffer_span(
    source: SeekableFile, span: Span, buffers: Iterable[memoryview], is_local_file: bool
) -> Iterator[SeekableFile]:
    """Consume `buffers`, the bytes of `span`, and yield a file that reads that span without a request."""
    size = span.stop - span.start
    if source.buffered_ranges or (is_local_file and size > MAX_IN_MEMORY_BYTES):
        deque(buffers, maxlen=0)
        yield source
    elif size <= MAX_IN_MEMORY_BYTES:
        span_buffer = pa.allocate_buffer(size)
        deque(map(pa.FixedSizeBufferWriter(span_buffer).write, buffers), maxlen=0)
        yield SeekableFile(source.size, source.fetch_range, {span.start: span_buffer})
    else:
        with _spool_span(source, span, buffers) as spooled_source:
            yield spooled_source


@contextmanager
def _spool_span(source: SeekableFile, span: Span, buffers: Iterable[memoryview]) -> Iterator[SeekableFile]:
    """Write `buffers` to a temporary file, and yield a file that reads `span` from there."""
    directory = tempfile.gettempdir()
    with run_with_retries(tempfile.TemporaryFile, "write to", directory) as spool:
        run_with_retries(partial(spool.writelines, buffers), "write to", directory)
        run_with_retries(spool.flush, "write to", directory)

        def fetch_range(start: int, stop: int) -> pa.Buffer:
            if start < span.start or stop > span.stop:
                return source.fetch_range(start, stop)
            read_spool = partial(read_buffer, spool.fileno(), start - span.start, stop - start)
            return run_with_retries(read_spool, "read", directory)

        yield SeekableFile(source.size, fetch_range)


def _list_spans(metadata: pq.FileMetaData, file_size: int) -> list[Span]:
    """Return a span for each row group, or one for the file if the row groups' offsets do not increase."""
    row_group_count = metadata.num_row_groups
    boundaries = [0]
    if metadata.num_columns:
        for index in range(1, row_group_count):
            column = metadata.row_group(index).column(0)
            boundaries.append(column.dictionary_page_offset or column.data_page_offset)
    boundaries.append(file_size)
    byte_ranges = list(pairwise(boundaries))
    if len(byte_ranges) != row_group_count or any(start >= stop for start, stop in byte_ranges):
        return [Span(0, file_size, range(row_group_count))]
    return [Span(start, stop, range(index, index + 1)) for index, (start, stop) in enumerate(byte_ranges)]


def _group_spans(spans: Sequence[Span], target_bytes: int) -> list[Sequence[Span]]:
    """Group adjacent spans until each group reaches `target_bytes`."""
    sizes = (span.stop - span.start for span in spans)
    return [spans[indices.start : indices.stop] for indices in group_by_size(sizes, target_bytes)]


def _merge_spans(spans: Sequence[Span]) -> Span:
    row_groups = range(spans[0].row_groups.start, spans[-1].row_groups.stop)
    return Span(spans[0].start, spans[-1].stop, row_groups)


def _hash_spans(shard_bytes: ShardBytes, stream: ByteStream, spans: Sequence[Span]) -> Iterator[memoryview]:
    return chain.from_iterable(
        shard_bytes.hash_span(stream.iter_views(span.stop - span.start), span.start) for span in spans
    )
