"""Hide data pages that hold no values from pyarrow, which mistakes one for the end of its column chunk.

The format allows such pages. Their headers are read here, and are passed to pyarrow with the type
`INDEX_PAGE`, which it skips. A header is a struct in Thrift's compact protocol.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.sizes import KiB, MiB
from shardmill.storage.seekable import SeekableFile

_HEADER_READ_SIZES = (KiB, 16 * KiB, 256 * KiB, 2 * MiB, 16 * MiB)
"""A header's length is known only once it is parsed. The last is pyarrow's own limit."""
_INDEX_PAGE_TYPE = b"\x02"
_PAGE_TYPE_OFFSET = 1

# Field ids of `PageHeader` and of the two data page headers.
_COMPRESSED_SIZE, _DATA_HEADER, _DATA_HEADER_V2 = 3, 5, 8
_VALUE_COUNT = 1

# Thrift's compact type ids.
_BOOLEANS, _INTEGERS, _BINARY, _STRUCT = (1, 2), (4, 5, 6), 8, 12

_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_FIRST_VALUE_COUNT = re.compile(
    rb"\x15[\x00\x06](?:\x15%b){2,3}[\x1c\x2c\x4c\x5c]\x15(%b)" % (_VARINT, _VARINT)
)
"""A data page's type, two sizes, optional checksum and value count, which fit in `_PREFIX_SIZE` bytes."""
_PREFIX_SIZE = 32

type _Fields = dict[int, Any]


def hide_empty_pages(source: SeekableFile, chunks: Iterable[pq.ColumnChunkMetaData]) -> SeekableFile:
    """Make pyarrow skip the empty data pages of some column chunks.

    Args:
        source: The file's bytes.
        chunks: The column chunks that will be read.

    Returns:
        `source` if there is no such page, and otherwise a view of it in which they are index pages.
    """
    type_offsets = sorted(
        page_offset + _PAGE_TYPE_OFFSET
        for chunk in chunks
        for page_offset in _iter_empty_pages(source, chunk)
    )
    if not type_offsets:
        return source

    def fetch_patched(start: int, stop: int) -> pa.Buffer:
        source.seek(start)
        data = bytearray(source.read(stop - start))
        for offset in type_offsets[bisect_left(type_offsets, start) : bisect_left(type_offsets, stop)]:
            data[offset - start : offset - start + 1] = _INDEX_PAGE_TYPE
        return pa.py_buffer(data)

    return SeekableFile(source.size, fetch_patched)


def get_chunk_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Locate a column chunk in its file.

    Args:
        chunk: The column chunk's metadata.

    Returns:
        The start and stop offsets of its pages.
    """
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return start, start + chunk.total_compressed_size


def _iter_empty_pages(source: SeekableFile, chunk: pq.ColumnChunkMetaData) -> Iterator[int]:
    """Yield the offsets of the empty data pages that precede the chunk's last value."""
    offset, stop = get_chunk_range(chunk)
    if not chunk.num_values or _has_one_data_page(source, chunk, stop):
        return
    remaining_count = chunk.num_values
    # A header that cannot be parsed is left to pyarrow, which reports the corruption.
    with suppress(IndexError, KeyError, RecursionError, TypeError, ValueError):
        while remaining_count > 0 and offset < stop:
            header, header_size = _read_header(source, offset, stop)
            data_header = header.get(_DATA_HEADER) or header.get(_DATA_HEADER_V2)
            if data_header:
                remaining_count -= data_header[_VALUE_COUNT]
                if not data_header[_VALUE_COUNT]:
                    yield offset
            offset += header_size + max(0, header[_COMPRESSED_SIZE])


def _has_one_data_page(source: SeekableFile, chunk: pq.ColumnChunkMetaData, chunk_stop: int) -> bool:
    """This spares small chunks the parsing of headers, which would take longer than decoding their values."""
    offset = source.seek(chunk.data_page_offset)
    match = _FIRST_VALUE_COUNT.match(bytes(source.read(max(0, min(_PREFIX_SIZE, chunk_stop - offset)))))
    return match is not None and _parse_varint(match[1], 0)[0] == 2 * chunk.num_values


def _read_header(source: SeekableFile, offset: int, chunk_stop: int) -> tuple[_Fields, int]:
    for read_size in _HEADER_READ_SIZES:
        source.seek(offset)
        with suppress(IndexError):
            return _parse_struct(bytes(source.read(min(read_size, chunk_stop - offset))), 0)
    raise ValueError("The page header has no end.")


def _parse_struct(data: bytes, position: int) -> tuple[_Fields, int]:
    """Return the integer and struct fields by id, and the position after the struct."""
    fields: _Fields = {}
    field_id = 0
    while data[position]:
        id_increment, type_id = divmod(data[position], 16)
        if not id_increment:
            raise ValueError("No field of a page header needs the long form.")
        field_id += id_increment
        position += 1
        if type_id in _INTEGERS:
            zigzag, position = _parse_varint(data, position)
            fields[field_id] = (zigzag >> 1) ^ -(zigzag & 1)
        elif type_id == _STRUCT:
            fields[field_id], position = _parse_struct(data, position)
        elif type_id == _BINARY:
            length, position = _parse_varint(data, position)
            position += length
        elif type_id not in _BOOLEANS:
            raise ValueError(f"No field of a page header has the type id {type_id}.")
    return fields, position + 1


def _parse_varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise ValueError("The varint is longer than 64 bits.")
