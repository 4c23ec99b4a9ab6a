"""Read JSON Lines: one object on each line, in UTF-8.

The stream is split into blocks of complete lines. Each block is first tried on the fast path with the current
schema, and falls back to the exact path if it does not conform. Both paths produce the same rows.

With several threads, the next blocks are parsed speculatively under the current schema. Such a result is used
only if the schema is still the same when the block's turn comes.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, override

import numpy as np
import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.format.content_sniffing import SNIFF_BYTES, diagnose_content
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.jsonl.exact import parse_texts
from shardmill.tasks.readers.jsonl.fast import ParsedBlock, can_parse, parse_block
from shardmill.tasks.readers.rows import ReadOptions, Rows, create_empty_rows
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.stream import ByteStream
from shardmill.threads import read_ahead

SCHEMA_SAMPLE_BYTES = 2**15
"""The first schema is inferred from this many bytes. A block of at most this size takes the exact path."""

_MAX_BACKOFF_BLOCKS = 32
_MAX_THREAD_COUNT = 8
"""More threads would only wait for the one that reads and writes the shard."""
_TRUNCATION_REASONS = ("invalid JSON", "not UTF-8")
"""If the last line has no newline and is rejected for one of these, the file counts as truncated."""
_UTF16_OR_UTF32_START = re.compile(rb"\xff\xfe|\xfe\xff|\0\0\xfe\xff|[{\[\s]\0|\0{1,3}[{\[]")
_INDENTED_JSON_MESSAGES = {
    re.compile(rb'\s*\{[ \t\r]*\n\s*"'): (
        "it is indented JSON, but each object must be on one line. Rewrite it with `jq -c .`, "
        "or skip it with --exclude."
    ),
    re.compile(rb"\s*\[[ \t\r]*\n\s*\{\s*\n"): "it is one JSON array. Give it a name that ends in .json.",
}


class JsonLinesReader(FormatReader):
    """Reads one row for each line that is not blank."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        return read_lines(open_json_stream(shard_bytes), options)


def open_json_stream(shard_bytes: ShardBytes) -> ByteStream:
    """Open a shard of JSON text.

    Args:
        shard_bytes: The shard.

    Returns:
        The decompressed stream, positioned after any byte order mark.

    Raises:
        BadShardError: If the first bytes indicate another encoding or another file format.
    """
    stream = shard_bytes.open()
    prefix = stream.peek(SNIFF_BYTES)
    if _UTF16_OR_UTF32_START.match(prefix):
        raise BadShardError("it is UTF-16 or UTF-32, not UTF-8, which JSON requires. Save it as UTF-8.")
    diagnosis = diagnose_content(prefix) if prefix else None
    if diagnosis:
        raise BadShardError(diagnosis)
    if prefix.startswith(BOM_UTF8):
        stream.skip(len(BOM_UTF8))
    return stream


def read_lines(stream: ByteStream, options: ReadOptions) -> Iterator[Rows]:
    """Parse a stream of JSON Lines.

    Args:
        stream: The result of `open_json_stream`.
        options: The reader's options.

    Yields:
        Batches of rows, whose positions are line numbers.

    Raises:
        BadShardError: If the stream is indented JSON, is truncated, or exceeds a limit.
    """
    prefix = stream.peek(SCHEMA_SAMPLE_BYTES + SNIFF_BYTES)
    for pattern, message in _INDENTED_JSON_MESSAGES.items():
        if pattern.match(prefix):
            raise BadShardError(message)
    if b"\n" not in prefix and b"}\r{" in prefix:  # Lines end in CR, which cannot occur in a JSON string.
        stream = ByteStream(buffer.replace(b"\r", b"\n") for buffer in stream.iter_remaining())
    with closing(_FastPath(options)) as fast_path:
        yield from _parse_blocks(fast_path.iter_blocks(stream), fast_path, options)


def _parse_blocks(blocks: Iterator[_Block], fast_path: _FastPath, options: ReadOptions) -> Iterator[Rows]:
    schema = pa.schema([])
    line_number = 1
    may_defer = False
    for block, speculation in blocks:
        if block is None:
            subject = f"a line at or shortly after line {line_number:,}"
            raise limits.create_size_error(subject, limits.MAX_LINE_BYTES, "Split it into rows.")
        parsed_block = fast_path.try_parse(block, schema, speculation)
        if parsed_block:
            schema = parsed_block.batch.schema
            yield parsed_block.to_rows(line_number)
            line_number += parsed_block.batch.num_rows
            continue
        # This is several times as fast as `bytes.count`.
        newline_count = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        is_terminated = block.endswith(b"\n")
        if may_defer and is_terminated and newline_count <= limits.BATCH_ROWS:
            parse_deferred = partial(_parse_values, block, line_number, options)
            yield replace(create_empty_rows(options), parse_deferred=parse_deferred)
        elif not block.isspace():
            for rows in parse_texts(_split_lines(block), line_number, schema, options):
                if not is_terminated:
                    _validate_last_line(rows, line_number + newline_count)
                schema = rows.batch.schema
                may_defer |= options.defer_parsing and bool(rows.values)
                yield rows
        line_number += newline_count


def _parse_values(block: bytes, first_position: int, options: ReadOptions) -> Rows:
    """Parse at most `BATCH_ROWS` lines under `as_values`, which needs no schema and gives one batch."""
    batches = list(parse_texts(_split_lines(block), first_position, pa.schema([]), options))
    [rows] = batches or [create_empty_rows(options)]
    return rows


def _validate_last_line(rows: Rows, line_number: int) -> None:
    """Raise if the unterminated line `line_number` was rejected for a reason that indicates truncation."""
    if not rows.rejects:
        return
    reject = rows.rejects[-1]
    if reject.position == line_number and reject.reason in _TRUNCATION_REASONS:
        raise BadShardError(
            f"it is truncated: it stops in the middle of line {line_number:,}. Download or write it again."
        )


class _Speculation(NamedTuple):
    schema: pa.Schema
    future: Future[ParsedBlock | None]


class _Block(NamedTuple):
    data: bytes | None
    """Complete lines, or None for a line that exceeds `MAX_LINE_BYTES`."""
    speculation: _Speculation | None


class _FastPath:
    """Backs off exponentially after consecutive failures, so that an irregular shard is not parsed twice."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._blocks_to_skip = 0
        self._next_backoff = 0
        self._thread_count = min(options.thread_count, _MAX_THREAD_COUNT)
        self._thread_pool = ThreadPoolExecutor(self._thread_count, thread_name_prefix="shardmill-parse")
        self._predicted_schema: pa.Schema | None = None
        self._read_ahead_depth = 0

    def iter_blocks(self, stream: ByteStream) -> Iterator[_Block]:
        """Return the blocks of `stream`. While the fast path succeeds, each thread parses one in advance."""
        return read_ahead(self._start_blocks(stream), lambda: self._read_ahead_depth)

    def try_parse(
        self, block: bytes, schema: pa.Schema, speculation: _Speculation | None
    ) -> ParsedBlock | None:
        """Return the rows of `block`, or None if it must take the exact path."""
        self._predicted_schema = None
        if self._blocks_to_skip:
            self._blocks_to_skip -= 1
            return None
        if len(block) <= SCHEMA_SAMPLE_BYTES or self._options.as_values:
            return None
        if not schema.names:
            sample_end = block.rfind(b"\n", 0, SCHEMA_SAMPLE_BYTES) + 1
            for sample in parse_texts(_split_lines(block[:sample_end]), 1, schema, self._options):
                schema = sample.batch.schema
        if not can_parse(schema):
            return None
        if speculation and speculation.schema.equals(schema, check_metadata=True):
            parsed_block = speculation.future.result()
        else:
            parsed_block = parse_block(block, schema)
        if parsed_block:
            self._next_backoff = 0
            self._predicted_schema = parsed_block.batch.schema
        else:
            self._blocks_to_skip = self._next_backoff
            self._next_backoff = min(4 * self._next_backoff + 2, _MAX_BACKOFF_BLOCKS)
        return parsed_block

    def close(self) -> None:
        """End the threads."""
        self._thread_pool.shutdown(cancel_futures=True)

    def _start_blocks(self, stream: ByteStream) -> Iterator[_Block]:
        while block := stream.read_lines(limits.BATCH_BYTES, limits.MAX_LINE_BYTES):
            schema = self._predicted_schema
            # A block with a very long line is parsed alone, which bounds the memory.
            if schema and self._thread_count > 1 and len(block) <= 2 * limits.BATCH_BYTES:
                self._read_ahead_depth = self._thread_count
                yield _Block(
                    block, _Speculation(schema, self._thread_pool.submit(parse_block, block, schema))
                )
            else:
                self._read_ahead_depth = 0
                yield _Block(block, None)
        if block is None:
            yield _Block(None, None)


def _split_lines(block: bytes) -> list[bytes]:
    lines = block.split(b"\n")
    if not lines[-1]:
        lines.pop()
    return lines
