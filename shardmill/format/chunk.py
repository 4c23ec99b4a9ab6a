"""A chunk is a standard Arrow IPC file of about 64 MiB, which holds blocks under one schema.

A chunk with large rows also has an *outline*: a second Arrow file with the same blocks, holding only the
small columns and the lengths of the lists. Filters and narrow selections read that instead.
"""

import uuid
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill.format.block import Codec, measure_nbytes
from shardmill.format.columns import Columns
from shardmill.format.statistics import compute_statistics
from shardmill.format.types import is_list
from shardmill.sizes import KiB, MiB
from shardmill.storage.backends.base import BytesLike

CHUNK_BYTES = 64 * MiB

Compression = Codec | Literal["auto"]

_MAX_OUTLINE_FRACTION = 1 / 8
_MIN_ROW_BYTES_FOR_OUTLINE = 256
_MIN_COMPRESSED_BLOCK_BYTES = 4 * KiB
_COMPRESSION_SAMPLE_BYTES = 256 * KiB
_IPC_MAGIC_BYTES = 8


def get_chunk_path(chunk_id: str) -> str:
    """Locate a chunk.

    Args:
        chunk_id: The chunk's id.

    Returns:
        Its path, relative to the dataset.
    """
    return f"chunks/{chunk_id}.arrow"


def get_outline_path(chunk_id: str) -> str:
    """Locate a chunk's outline.

    Args:
        chunk_id: The chunk's id.

    Returns:
        The outline's path, relative to the dataset.
    """
    return f"outlines/{chunk_id}.arrow"


def get_length_column_name(column_name: str) -> str:
    """Name the outline's column of list lengths.

    Args:
        column_name: A list column of the chunk.

    Returns:
        The name of the column that holds the length of each list.
    """
    return f"__length__.{column_name}"


def choose_codec(block: pa.RecordBatch, is_remote: bool) -> Codec:
    """Choose a chunk's codec from the compression ratio of a sample.

    A ratio of 2 justifies compression for downloads. On a local disk, an uncompressed block is memory-mapped
    at almost no cost, and zstd makes ingestion and loading about twice as slow, so it requires a ratio of 3.

    Args:
        block: The chunk's first block.
        is_remote: Whether the dataset is in remote storage.

    Returns:
        "zstd" or "none".
    """
    nbytes = measure_nbytes(block)
    if nbytes < _MIN_COMPRESSED_BLOCK_BYTES:
        return "none"
    sample_row_count = max(1, block.num_rows * _COMPRESSION_SAMPLE_BYTES // nbytes)
    sample = block.slice(0, sample_row_count).serialize()
    compressed_size = len(pa.Codec("zstd", 1).compress(sample))
    min_ratio = 2 if is_remote else 3
    return "zstd" if min_ratio * compressed_size <= len(sample) else "none"


class ChunkBuilder:
    """Serializes blocks into one chunk and its outline.

    Args:
        first_block: The first block, which determines the schema and the outline's columns.
        codec: The compression of the chunk.

    Attributes:
        id: The chunk's random id.
        schema: The schema of every block.
        nbytes: The total size of the blocks in memory.
    """

    def __init__(self, first_block: pa.RecordBatch, codec: Codec) -> None:
        self.id = uuid.uuid4().hex
        self.schema = first_block.schema
        self.nbytes = 0
        self._codec = codec
        self._outline_columns = _select_outline_columns(first_block)
        self._chunk_file = _IpcFile(codec)
        self._outline_file = _IpcFile("none")
        self._block_columns: list[Columns] = []
        self._block_records: list[dict[str, int]] = []
        self._statistics: list[dict[str, Any]] = []
        self.add_block(first_block)

    def add_block(self, block: pa.RecordBatch) -> None:
        """Append a block.

        Args:
            block: Rows under `schema`.
        """
        nbytes = measure_nbytes(block)
        record = {"rows": block.num_rows, "weight": nbytes, **self._chunk_file.append_block(block)}
        if self._outline_columns is not None:
            outline_range = self._outline_file.append_block(_build_outline(block, self._outline_columns))
            record |= {f"outline_{key}": value for key, value in outline_range.items()}
        self._statistics += compute_statistics(block, len(self._block_records))
        self._block_columns.append(Columns.from_batch(block))
        self._block_records.append(record)
        self.nbytes += nbytes

    def finish(self, source: str) -> tuple[dict[str, Any], dict[str, Sequence[BytesLike]]]:
        """Complete the chunk.

        Args:
            source: The key of the shard that its rows come from.

        Returns:
            The chunk's row of `CHUNK_TABLE_SCHEMA`, and the buffers of each file to store, by path.
        """
        files = {get_chunk_path(self.id): self._chunk_file.finish()}
        record = {
            "id": self.id,
            "source": source,
            "rows": sum(block_record["rows"] for block_record in self._block_records),
            "size": self._chunk_file.size,
            "checksum": self._chunk_file.frame_hasher.intdigest(),
            "codec": self._codec,
            "columns": msgspec.json.encode(Columns.merge(self._block_columns).to_stored()),
            "blocks": self._block_records,
            "statistics": self._statistics,
        }
        if self._outline_columns is not None and len(self._block_records) > 1:
            files[get_outline_path(self.id)] = self._outline_file.finish()
            record |= {
                "outline_schema": self._outline_file.schema.serialize().to_pybytes(),
                "outline_size": self._outline_file.size,
                "outline_checksum": self._outline_file.frame_hasher.intdigest(),
            }
        return record, files


def _select_outline_columns(block: pa.RecordBatch) -> list[str] | None:
    """Return the columns that the outline copies, or None if the chunk needs no outline."""
    total_nbytes = block.nbytes
    if total_nbytes < _MIN_ROW_BYTES_FOR_OUTLINE * block.num_rows:
        return None
    column_sizes = [array.nbytes for array in block.columns]
    remaining_nbytes = total_nbytes * _MAX_OUTLINE_FRACTION
    selected_names = set()
    for nbytes, name in sorted(zip(column_sizes, block.schema.names, strict=True)):
        remaining_nbytes -= nbytes
        if remaining_nbytes >= 0:
            selected_names.add(name)
    if not selected_names and not any(map(is_list, block.schema.types)):
        return None
    return [name for name in block.schema.names if name in selected_names]


def _build_outline(block: pa.RecordBatch, column_names: list[str]) -> pa.RecordBatch:
    outline = block.select(column_names)
    for field in block.schema:
        if is_list(field.type):
            lengths = pc.list_value_length(block[field.name])
            outline = outline.append_column(get_length_column_name(field.name), lengths)
    return outline


class _IpcFile:
    """An IPC file that keeps the buffers that Arrow writes, so that no block is copied before it is stored.

    Attributes:
        size: The number of bytes written.
        frame_hasher: The checksum of the bytes before the first block and after the last.
    """

    closed = False

    def __init__(self, codec: Codec) -> None:
        self.size = 0
        self.frame_hasher = xxhash.xxh3_64()
        self._codec = None if codec == "none" else pa.Codec(codec)
        self._buffers: list[BytesLike] = []

    def write(self, data: BytesLike) -> None:
        """Implement the file protocol for Arrow's writer."""
        self._buffers.append(data)
        self.size += len(data)

    def append_block(self, block: pa.RecordBatch) -> dict[str, int]:
        """Write `block`, and return the offset, size and checksum of its IPC message."""
        offset = self.size
        first_buffer_index = len(self._buffers)
        header_size = 0
        if not offset:
            self.schema = block.schema
            options = pa.ipc.IpcWriteOptions(compression=self._codec, use_threads=False)
            self._writer = pa.ipc.new_file(self, block.schema, options=options)
            # Arrow writes the file's magic number and schema together with the first block.
            header_size = _IPC_MAGIC_BYTES + len(block.schema.serialize())
        self._writer.write_batch(block)
        block_hasher = xxhash.xxh3_64()
        written_size = 0
        for buffer in self._buffers[first_buffer_index:]:
            hasher = self.frame_hasher if written_size < header_size else block_hasher
            hasher.update(buffer)
            written_size += len(buffer)
        return {
            "offset": offset + header_size,
            "size": written_size - header_size,
            "checksum": block_hasher.intdigest(),
        }

    def finish(self) -> Sequence[BytesLike]:
        """Write the footer, and return all buffers of the file."""
        first_footer_index = len(self._buffers)
        self._writer.close()
        del self._writer  # The reference cycle would keep the buffers alive until a garbage collection.
        for buffer in self._buffers[first_footer_index:]:
            self.frame_hasher.update(buffer)
        return self._buffers
