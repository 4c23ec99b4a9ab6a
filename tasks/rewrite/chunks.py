"""The job in which a worker writes selected rows of stored chunks to new chunks."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardmill.format.block import measure_nbytes
from shardmill.format.chunk import CHUNK_BYTES, Compression
from shardmill.format.fetch import read_chunk
from shardmill.format.values import conform_batch
from shardmill.storage.store import Store
from shardmill.table.chunk_entries import ChunkEntry
from shardmill.tasks.conversion.chunk_writer import ChunkWriter
from shardmill.tasks.rewrite.growth import RowShape
from shardmill.tasks.rewrite.masks import PackedMask, unpack_mask


@dataclass(frozen=True)
class ChunkSelection:
    """Some rows of a chunk.

    Attributes:
        chunk: The chunk.
        mask: The selected rows, or None for all.
    """

    chunk: ChunkEntry
    mask: PackedMask | None = None


@dataclass(frozen=True)
class RewriteJob:
    """Rows of one or more chunks, to be written consecutively.

    Attributes:
        inputs: The rows, in order.
        schema: The output's schema. Defaults to that of the input, which must then be a single chunk.
        compression: The output's codec. Defaults to that of the first input.
    """

    inputs: Sequence[ChunkSelection]
    schema: pa.Schema | None = None
    compression: Compression | None = None

    @property
    def cache_key(self) -> Hashable:
        """Equal for jobs that write the same rows with the same types."""
        return tuple((selection.chunk.id, selection.mask) for selection in self.inputs), self.schema

    def __str__(self) -> str:
        return f"the chunks of {self.inputs[0].chunk.source}"


def rewrite_chunks(job: RewriteJob, store: Store) -> pa.Table:
    """Run a job, on a worker. Its memory is a few chunks, however large the output is.

    Args:
        job: The rows to write.
        store: The dataset's store.

    Returns:
        The manifest rows of the new chunks.
    """
    first_chunk = job.inputs[0].chunk.read_row()
    with ChunkWriter(store, first_chunk["source"], job.compression or first_chunk["codec"]) as writer:
        for batch in _concatenate_batches(_read_selected_rows(job, store)):
            writer.write(batch)
        return writer.finish()


def _read_selected_rows(job: RewriteJob, store: Store) -> Iterator[pa.RecordBatch]:
    for selection in job.inputs:
        mask = unpack_mask(selection.mask, selection.chunk.row_count)
        start = 0
        for batch in read_chunk(store, selection.chunk.read_row()):
            batch_mask = mask[start : start + len(batch)]
            start += len(batch)
            if selection.mask is not None and not batch_mask.all():
                batch = batch.filter(batch_mask)
            if job.schema is None or batch.schema.equals(job.schema):
                yield batch
            else:
                yield from _conform_in_slices(batch, job.schema)


def _conform_in_slices(batch: pa.RecordBatch, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The nulls that `schema` adds can be thousands of times as large as the block."""
    if len(batch) <= 1 or RowShape.from_batch(batch).estimate_nbytes(schema) <= CHUNK_BYTES // 8:
        yield conform_batch(batch, schema)
        return
    middle = len(batch) // 2
    yield from _conform_in_slices(batch[:middle], schema)
    yield from _conform_in_slices(batch[middle:], schema)


def _concatenate_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Copy about a chunk at a time. The copies have none of the padding of the old blocks."""
    buffered_batches = []
    buffered_nbytes = 0
    for batch in batches:
        buffered_batches.append(batch)
        buffered_nbytes += measure_nbytes(batch)
        if buffered_nbytes >= CHUNK_BYTES:
            yield pa.concat_batches(buffered_batches)
            buffered_batches.clear()
            buffered_nbytes = 0
    if buffered_batches:
        yield pa.concat_batches(buffered_batches)
