"""Split a source's record batches into blocks, and store the blocks as chunks."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import pyarrow as pa

from shardmill.format.block import BLOCK_BYTES, Codec, measure_nbytes, split_into_blocks
from shardmill.format.chunk import CHUNK_BYTES, ChunkBuilder, Compression, choose_codec
from shardmill.format.columns import Columns
from shardmill.format.manifest import build_chunk_table
from shardmill.format.values import conform_batch
from shardmill.storage.store import Store
from shardmill.storage.urls import is_local

_MIN_BUFFER_FRACTION = 0.8
"""Buffered batches are split into blocks once they reach this fraction of `BLOCK_BYTES`."""


class ChunkWriter:
    """Writes one source's rows in order. Up to two chunks are uploaded while the next one fills.

    Use it as a context manager, and call `finish` before leaving the block.

    Args:
        store: The dataset's store.
        source: The URL that the chunks are recorded under.
        compression: A codec, or "auto" to choose one from the first block of each chunk.
    """

    def __init__(self, store: Store, source: str, compression: Compression = "auto") -> None:
        self._store = store
        self._source = source
        self._compression = compression
        self._columns: Columns | None = None
        self._buffered_batches: list[pa.RecordBatch] = []
        self._buffered_nbytes = 0
        self._chunk: ChunkBuilder | None = None
        self._chunk_records: list[dict[str, Any]] = []
        self._thread_pool = ThreadPoolExecutor(4, thread_name_prefix="shardmill-write")
        self._pending_writes: deque[list[Future[None]]] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._thread_pool.shutdown()

    def write(self, batch: pa.RecordBatch) -> None:
        """Append rows.

        Args:
            batch: If it changes the merged schema, it begins a new chunk.

        Raises:
            SchemaError: If its columns cannot be merged with those of earlier batches.
            StorageError: If an earlier chunk could not be stored.
        """
        if not batch.num_rows:
            return
        columns = Columns.from_batch(batch)
        if self._columns is not None:
            columns = Columns.merge([self._columns, columns])
            if not columns.schema.equals(self._columns.schema):
                self._finish_chunk()  # A chunk has one schema. Earlier chunks keep theirs.
        self._columns = columns
        self._buffered_batches.append(conform_batch(batch, columns.schema))
        self._buffered_nbytes += measure_nbytes(batch)
        if self._buffered_nbytes >= _MIN_BUFFER_FRACTION * BLOCK_BYTES:
            self._flush_blocks()

    def finish(self) -> pa.Table:
        """Store the remaining rows, and wait for all writes.

        Returns:
            The manifest rows of all chunks.

        Raises:
            StorageError: If a chunk could not be stored.
        """
        self._finish_chunk()
        self._wait_for_writes(max_pending_count=0)
        return build_chunk_table(self._chunk_records)

    def _flush_blocks(self) -> None:
        batches = self._buffered_batches
        self._buffered_batches = []
        self._buffered_nbytes = 0
        rows = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        for block in split_into_blocks(rows):
            chunk_nbytes = self._chunk.nbytes if self._chunk else 0
            if chunk_nbytes + measure_nbytes(block) >= CHUNK_BYTES:
                # Arrow pads a slice with the bytes that follow it. A copy keeps the next chunk's first row
                # out of this chunk, where it would survive its deletion.
                block = pa.concat_batches([block])
            if self._chunk is None:
                self._chunk = ChunkBuilder(block, self._choose_codec(block))
            else:
                self._chunk.add_block(block)
            if self._chunk.nbytes >= CHUNK_BYTES:
                self._finish_chunk()

    def _choose_codec(self, block: pa.RecordBatch) -> Codec:
        if self._compression != "auto":
            return self._compression
        is_remote = not is_local(self._store.url)
        return choose_codec(block, is_remote)

    def _finish_chunk(self) -> None:
        if self._buffered_batches:
            self._flush_blocks()
        if self._chunk is None:
            return
        record, files = self._chunk.finish(self._source)
        self._chunk = None
        self._wait_for_writes(max_pending_count=1)
        writes = [self._thread_pool.submit(self._store.write, name, parts) for name, parts in files.items()]
        self._pending_writes.append(writes)
        self._chunk_records.append(record)

    def _wait_for_writes(self, max_pending_count: int) -> None:
        while len(self._pending_writes) > max_pending_count:
            for write in self._pending_writes.popleft():
                write.result()
