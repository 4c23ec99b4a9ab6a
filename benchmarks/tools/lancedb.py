"""LanceDB's `StreamingDataset`, with a full shuffle."""

from collections.abc import Iterator
from itertools import batched, chain

import lancedb
import pyarrow as pa
from lancedb.streaming import StreamingDataset

from benchmarks.job import Job
from benchmarks.shards import read_rows
from benchmarks.tools.collate import Batch, from_table

PRELOAD = ()
READ_BATCHES = 8


def convert(job: Job) -> None:
    rows = batched(chain.from_iterable(map(read_rows, job.shards)), 4096, strict=False)
    first = pa.RecordBatch.from_pylist(next(rows))
    parts = chain([first], (pa.RecordBatch.from_pylist(row_group, first.schema) for row_group in rows))
    lancedb.connect(job.path).create_table("rows", pa.RecordBatchReader.from_batches(first.schema, parts))


def iter_batches(job: Job) -> Iterator[Batch]:
    """Its transform must return an item for each row. Batches padded with None avoid a dict for each."""
    size = job.workload.batch_size

    def collate_batches(rows: pa.RecordBatch) -> list[Batch | None]:
        collated = [
            from_table(job, pa.table(rows[start : start + size])) for start in range(0, len(rows), size)
        ]
        return collated + [None] * (len(rows) - len(collated))

    table = lancedb.connect(job.path).open_table("rows")
    return filter(
        None, StreamingDataset(table, read_batch_size=READ_BATCHES * size, transform=collate_batches)
    )
