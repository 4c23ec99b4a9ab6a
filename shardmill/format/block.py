"""A block is one Arrow record batch of about 1 MiB: the unit of download, verification and shuffling."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec
import pyarrow as pa
import xxhash

from shardmill.sizes import MiB

BLOCK_BYTES = MiB
_MIN_ROW_BYTES = 16
"""Smaller rows count as this size, since shuffling also costs a few indices for each row."""

Codec = Literal["zstd", "lz4", "none"]


def compute_checksum(data: bytes | pa.Buffer) -> int:
    """Compute the format's checksum.

    Args:
        data: The stored bytes.

    Returns:
        Their 64-bit XXH3.
    """
    return xxhash.xxh3_64_intdigest(data)


def compute_digest(value: object) -> str:
    """Hash a Python value.

    Args:
        value: Any value that msgspec can encode.

    Returns:
        The 128-bit XXH3 of its MessagePack encoding, in hex.
    """
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(value))


def measure_nbytes(batch: pa.RecordBatch) -> int:
    """Measure the size that the `counts` manifest stores as `weight`.

    Args:
        batch: The rows.

    Returns:
        Their size in memory, and at least 16 bytes for each row.
    """
    return max(int(batch.nbytes), _MIN_ROW_BYTES * int(batch.num_rows))


def split_into_blocks(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Split rows into blocks of similar size.

    Args:
        batch: The rows.

    Yields:
        Consecutive slices of about `BLOCK_BYTES`. A larger row forms a block by itself.
    """
    while batch.num_rows > 1:
        remaining_nbytes = measure_nbytes(batch)
        block_count = math.ceil(remaining_nbytes / BLOCK_BYTES - 0.1)
        if block_count <= 1:
            break
        estimated_row_count = max(1, batch.num_rows // block_count)
        row_count = _count_fitting_rows(batch, remaining_nbytes / block_count, estimated_row_count)
        yield batch[:row_count]
        batch = batch[row_count:]
    yield batch


def _count_fitting_rows(batch: pa.RecordBatch, target_nbytes: float, estimated_row_count: int) -> int:
    """Return the length of a prefix of about `target_nbytes`: the estimate, if it is within 10%."""

    def measure_prefix(row_count: int) -> int:
        return measure_nbytes(batch[:row_count])

    max_nbytes = 1.1 * min(target_nbytes, BLOCK_BYTES)
    if 0.9 * target_nbytes <= measure_prefix(estimated_row_count) <= max_nbytes:
        return estimated_row_count
    return max(1, bisect_right(range(1, batch.num_rows), target_nbytes, key=measure_prefix))


@dataclass(frozen=True)
class Extent:
    """The byte range of a stored block, and the metadata that is needed to verify and decode it.

    Attributes:
        file: The path of the chunk or outline, relative to the dataset.
        offset: The start of the block's IPC message in `file`.
        size: The message's length in bytes.
        checksum: The message's checksum.
        schema: The schema of `file`.
        codec: The compression of the block's buffers.
    """

    file: str
    offset: int
    size: int
    checksum: int
    schema: pa.Schema
    codec: Codec

    @property
    def chunk_id(self) -> str:
        """The id of the chunk that the block belongs to."""
        return self.file.rpartition("/")[2].removesuffix(".arrow")

    def matches(self, data: pa.Buffer) -> bool:
        """Verify the block.

        Args:
            data: The bytes that were read.

        Returns:
            Whether they have the recorded size and checksum.
        """
        return len(data) == self.size and compute_checksum(data) == self.checksum

    def decode(self, data: pa.Buffer, column_names: Collection[str]) -> pa.RecordBatch:
        """Decode the block. Only the requested columns are decompressed.

        Args:
            data: The verified bytes.
            column_names: The columns to decode.

        Returns:
            Those of `column_names` that the block has, in stored order.
        """
        column_indices = [index for index, name in enumerate(self.schema.names) if name in column_names]
        if self.codec == "none" or not column_indices:
            batch = pa.ipc.read_record_batch(data, self.schema)
            return batch if len(column_indices) == batch.num_columns else batch.select(column_indices)
        # Only the stream reader accepts options. Arrow's thread pool has one thread under torchrun.
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=column_indices)
        stream = b"".join((self.schema.serialize(), data))
        return pa.ipc.open_stream(stream, options=options).read_next_batch()
