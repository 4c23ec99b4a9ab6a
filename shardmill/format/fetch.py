"""Fetch blocks, and verify them."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill.errors import NotFoundError
from shardmill.format.block import Codec, Extent
from shardmill.format.chunk import CHUNK_BYTES, get_chunk_path, get_outline_path
from shardmill.format.manifest import create_corruption_error, parse_columns
from shardmill.storage.store import Store

ChunkRow = dict[str, Any]
"""A row of `CHUNK_TABLE_SCHEMA`."""


def fetch_extents(store: Store, extents: Sequence[Extent], max_gap: int = 0) -> list[pa.Buffer]:
    """Read and verify blocks.

    Args:
        store: The dataset's store.
        extents: The blocks to read.
        max_gap: Consecutive extents of a file share a request if at most this many bytes separate them.

    Returns:
        The bytes of each extent.

    Raises:
        CorruptionError: If a file is missing, or a block does not match its checksum.
    """
    buffers = []
    for request_extents in _coalesce_extents(extents, max_gap):
        buffers += _read_coalesced(store, request_extents)
    # A separate pass: hashing evicts the CPU cache, which halves the speed of the Python code that follows.
    for extent, is_valid in zip(extents, map(Extent.matches, extents, buffers, strict=True), strict=True):
        if not is_valid:
            raise create_corruption_error(store, extent.file)
    return buffers


def get_chunk_extents(chunk: ChunkRow, in_outline: bool = False) -> list[Extent]:
    """Locate a chunk's blocks.

    Args:
        chunk: The chunk's manifest row.
        in_outline: Whether to locate them in the chunk's outline, which must exist.

    Returns:
        The extent of each block.
    """
    codec: Codec
    if in_outline:
        path = get_outline_path(chunk["id"])
        schema = pa.ipc.read_schema(pa.py_buffer(chunk["outline_schema"]))
        codec = "none"
        key_prefix = "outline_"
    else:
        path = get_chunk_path(chunk["id"])
        schema = parse_columns(chunk["columns"]).schema
        codec = chunk["codec"]
        key_prefix = ""
    keys = [key_prefix + key for key in ("offset", "size", "checksum")]
    ranges = (map(block.get, keys) for block in chunk["blocks"])
    return [Extent(path, offset, size, checksum, schema, codec) for offset, size, checksum in ranges]


def read_chunk(store: Store, chunk: ChunkRow, column_names: Collection[str] = ()) -> Iterator[pa.RecordBatch]:
    """Read a chunk, which need not be published. The outline is used if it has all requested columns.

    Args:
        store: The dataset's store.
        chunk: The chunk's manifest row.
        column_names: The columns to read. Defaults to all.

    Yields:
        Each block, in the chunk's stored types.

    Raises:
        CorruptionError: If the file is missing, or a block does not match its checksum.
    """
    extents = get_chunk_extents(chunk, in_outline=bool(column_names and chunk["outline_schema"]))
    if not set(column_names).issubset(extents[0].schema.names):
        extents = get_chunk_extents(chunk)
    for extent, data in zip(extents, fetch_extents(store, extents, CHUNK_BYTES), strict=True):
        yield extent.decode(data, column_names or extent.schema.names)


def _coalesce_extents(extents: Sequence[Extent], max_gap: int) -> list[list[Extent]]:
    requests: list[list[Extent]] = []
    previous = None
    for extent in extents:
        is_adjacent = (
            previous is not None
            and previous.file == extent.file
            and 0 <= extent.offset - previous.offset - previous.size <= max_gap
        )
        if not is_adjacent:
            requests.append([])
        requests[-1].append(extent)
        previous = extent
    return requests


def _read_coalesced(store: Store, extents: list[Extent]) -> list[pa.Buffer]:
    path = extents[0].file
    start = extents[0].offset
    stop = extents[-1].offset + extents[-1].size
    try:
        data = store.read_range(path, start, stop - start, immutable=True)
    except NotFoundError:
        raise create_corruption_error(store, path, "is missing") from None
    return [data[extent.offset - start : extent.offset - start + extent.size] for extent in extents]
