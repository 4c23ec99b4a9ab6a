"""Helpers for tests that read datasets through the loaders."""

import json
from itertools import chain, pairwise, zip_longest

import numpy as np
import pyarrow as pa

from shardmill.loaders import StreamingDataLoader
from tests.support.datasets import publish_tables

SMALL_BLOCK_BYTES = 1024


def write_numbered_dataset(url, row_count=500, source_count=3, first_id=0, **options):
    """Publish a dataset of many small blocks, whose `id` column counts up from `first_id`."""
    ids = np.arange(first_id, first_id + row_count)
    table = pa.table({"id": ids, "text": [f"row {row_id} " * 4 for row_id in ids]})
    offsets = np.linspace(0, row_count, source_count + 1).astype(int)
    tables = [table[start:stop] for start, stop in pairwise(offsets)]
    return publish_tables(url, *tables, **{"block_bytes": SMALL_BLOCK_BYTES, **options})


def write_incompressible_dataset(url, megabytes, row_bytes=4096, block_bytes=64 * 1024):
    """Publish a dataset with an `id` column and a `payload` column of random bytes."""
    row_count = megabytes * 10**6 // row_bytes
    random_bytes = np.random.default_rng(0).bytes(row_count * row_bytes)
    payload = [random_bytes[index * row_bytes : (index + 1) * row_bytes] for index in range(row_count)]
    return publish_tables(url, {"id": np.arange(row_count), "payload": payload}, block_bytes=block_bytes)


def collect_ids(batches, column="id"):
    """Return the values of `column` as one list for each batch."""
    return [batch[column].tolist() for batch in batches]


def collate_lists(rows):
    """A `collate_fn` that keeps the rows, with lists in place of arrays, so that batches can be compared."""
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]


def flatten(lists):
    return list(chain.from_iterable(lists))


def make_rank_loaders(make_dataset, world_size, batch_size, state=None, **options):
    """Return one loader for each rank, all in this process. `make_dataset` takes `rank` and `world_size`."""
    loaders = [
        StreamingDataLoader(make_dataset(rank=rank, world_size=world_size), batch_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def run_steps(loaders, column="id"):
    """Yield each step's `column` values by rank, and the state after it, which must be equal on all ranks."""
    for batches in zip_longest(*loaders):
        assert None not in batches, "the ranks take different numbers of steps"
        states = [loader.state_dict() for loader in loaders]
        assert all(state == states[0] for state in states)
        yield collect_ids(batches, column), states[0]
