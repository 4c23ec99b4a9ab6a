"""Convert the peers' rows and tables to the agreed batch types, with as few copies as possible."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.job import Job
from benchmarks.shards import Row, split_list_column

Batch = dict[str, Any]

# Copying read-only buffers first would only handicap the peers.
warnings.filterwarnings("ignore", "The given (NumPy array|buffer) is not writable")


def make_collate_fn(job: Job) -> Callable[[Sequence[Row]], Batch]:
    return partial(_from_rows, job)


def _from_rows(job: Job, rows: Sequence[Row]) -> Batch:
    batch: Batch = {}
    for name, column_type in job.workload.columns.items():
        values = [row[name] for row in rows]
        if column_type == "int64":
            batch[name] = torch.from_numpy(np.array(values, column_type))
        else:
            batch[name] = values
    return _decode_batch(job, batch)


def from_table(job: Job, table: pa.Table) -> Batch:
    batch: Batch = {}
    for name, column_type in job.workload.columns.items():
        column = table[name].combine_chunks()
        if column_type == "int64":
            batch[name] = torch.from_numpy(column.to_numpy())
        elif column_type == "vector":
            batch[name] = torch.from_numpy(column.flatten().to_numpy().reshape(len(column), -1))
        elif column_type == "ragged":
            batch[name] = split_list_column(column)
        elif pa.types.is_struct(column.type):  # Hugging Face's undecoded image.
            batch[name] = column.field("bytes").to_pylist()
        else:
            batch[name] = column.to_pylist()
    return _decode_batch(job, batch)


def _decode_batch(job: Job, batch: Batch) -> Batch:
    if job.feature != "decode":
        return batch
    from benchmarks.tools import decoding  # Only the peers' environments have its imports.

    return decoding.decode_batch(batch)


def return_unchanged(batch: Batch) -> Batch:
    """Collate for a `DataLoader` over complete batches. The default would traverse every list in them."""
    return batch
