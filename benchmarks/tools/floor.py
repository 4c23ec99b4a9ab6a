"""No peer, but the least that any conversion with these libraries does: decode each shard, and write it.

It neither hashes, validates nor records anything.
"""

import multiprocessing
import os
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from benchmarks.job import Job

_BLOCK_BYTES = 2 << 20
_BATCH_ROWS = 256


def convert(job: Job) -> None:
    os.makedirs(job.path)
    paths = [(shard, f"{job.path}/{index}.arrow") for index, shard in enumerate(job.shards)]
    with multiprocessing.Pool() as pool:
        pool.starmap(_convert_shard, paths, chunksize=1)


def _convert_shard(input_path: str, output_path: str) -> None:
    batches = _read_batches(input_path)
    first_batch = next(batches)
    with pa.ipc.new_file(output_path, first_batch.schema) as writer:
        writer.write_batch(first_batch)
        for batch in batches:
            writer.write_batch(batch)


def _read_batches(path: str) -> Iterator[pa.RecordBatch]:
    if path.endswith(".parquet"):
        yield from pq.ParquetFile(path).iter_batches(_BATCH_ROWS, use_threads=False)
    else:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
        yield from pyarrow.json.open_json(pa.input_stream(path), options)
