"""Mosaic Streaming: one `MDSWriter` for each core, and its dataset by index."""

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from streaming import MDSWriter, StreamingDataset
from streaming.base.util import merge_index

from benchmarks.job import Job
from benchmarks.shards import Row, read_rows

PRELOAD = ()


def convert(job: Job) -> None:
    groups = enumerate(np.array_split(job.shards, min(os.cpu_count(), len(job.shards))))
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.starmap(_write, [(job, group_index, shards.tolist()) for group_index, shards in groups])
    merge_index(job.path, keep_local=True)


def _write(job: Job, group: int, shards: list[str]) -> None:
    with MDSWriter(out=f"{job.path}/{group:03}", columns=dict(job.workload.columns)) as writer:
        for shard in shards:
            for row in read_rows(shard):
                writer.write(row)


def make_indexer(job: Job) -> Callable[[list[int]], list[Row]]:
    # A new name for the directory: Mosaic refuses one that a killed run left registered in shared memory.
    link = Path(job.scratch, str(os.getpid()))
    link.symlink_to(job.path)
    return StreamingDataset(local=str(link), batch_size=job.workload.batch_size).__getitem__
