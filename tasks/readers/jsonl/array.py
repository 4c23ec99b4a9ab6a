"""Read a `.json` file, which is either one top-level array of objects or JSON Lines.

An array is split at its top-level commas while it is streamed, and each item is then parsed like a line.
"""

import re
from collections.abc import Iterator
from typing import override

import numpy as np
import pyarrow as pa

from shardmill.errors import BadShardError
from shardmill.tasks.readers import limits
from shardmill.tasks.readers.base import FormatReader
from shardmill.tasks.readers.jsonl.exact import parse_texts
from shardmill.tasks.readers.jsonl.lines import open_json_stream, read_lines
from shardmill.tasks.readers.rows import ReadOptions, Rows
from shardmill.tasks.readers.shard_bytes import ShardBytes
from shardmill.tasks.readers.stream import ByteStream

_ARRAY_START = re.compile(rb"\s*\[")
_MAX_ARRAY_START_BYTES = 2**12
_QUOTE, _COMMA = b'",'
_IS_STRUCTURAL = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class JsonArrayReader(FormatReader):
    """Reads one row for each item of the top-level array, or for each line if there is no array."""

    @override
    def read_rows(self, shard_bytes: ShardBytes, options: ReadOptions) -> Iterator[Rows]:
        stream = open_json_stream(shard_bytes)
        array_start = _ARRAY_START.match(stream.peek(_MAX_ARRAY_START_BYTES))
        if not array_start:
            yield from read_lines(stream, options)
            return
        stream.skip(array_start.end())
        schema = pa.schema([])
        position = 1
        for items in _split_items(stream):
            for rows in parse_texts(items, position, schema, options):
                schema = rows.batch.schema
                yield rows
            position += len(items)


def _split_items(stream: ByteStream) -> Iterator[list[bytes]]:
    """Yield the items that end in each block. `stream` starts after the opening bracket."""
    scanner = _ArrayScanner()
    partial_item: list[bytes] = []
    while scanner.depth:
        block = stream.read(limits.BATCH_BYTES)
        if not block:
            raise BadShardError("it is truncated, or a quote or bracket is missing: its array never closes.")
        items = []
        start = 0
        for end in scanner.find_item_ends(block):
            items.append(b"".join([*partial_item, block[start:end]]).strip())
            partial_item = []
            start = end + 1
        partial_item.append(block[start:])
        if sum(map(len, partial_item)) > limits.MAX_LINE_BYTES:
            raise limits.create_size_error("an array item", limits.MAX_LINE_BYTES, "Split it into rows.")
        yield items
    if partial_item[0].strip() or any(buffer.strip() for buffer in stream.iter_remaining()):
        raise BadShardError(
            "it has trailing data after its top-level array. Write one array, or one object on each line."
        )


class _ArrayScanner:
    """Tracks string state and bracket depth across blocks, starting after the array's opening bracket."""

    def __init__(self) -> None:
        self.depth = 1
        self._in_string = False
        self._in_escape = False

    def find_item_ends(self, block: bytes) -> list[int]:
        """Return the offsets of the top-level commas and of the closing bracket in the next block."""
        text = b"_" + block[1:] if self._in_escape else block
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._in_escape = text.endswith(b"\\")
        offsets = np.flatnonzero(np.frombuffer(text.translate(_IS_STRUCTURAL), bool))
        if not len(offsets):
            return []
        tokens = np.frombuffer(text, np.uint8)[offsets]
        is_quoted = np.logical_xor.accumulate(tokens == _QUOTE) ^ self._in_string
        depths = self.depth + np.where(is_quoted, 0, _DEPTH_CHANGE[tokens]).cumsum()
        is_item_end = (tokens == _COMMA) & ~is_quoted & (depths == 1)
        self.depth = int(depths[-1])
        self._in_string = bool(is_quoted[-1])
        closing_indices = np.flatnonzero(depths == 0)
        if len(closing_indices):
            self.depth = 0
            is_item_end[closing_indices[0]] = True
            is_item_end[closing_indices[0] + 1 :] = False
        item_ends: list[int] = offsets[is_item_end].tolist()
        return item_ends
