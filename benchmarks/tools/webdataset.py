"""WebDataset, on the raw tars as they are."""

import os
from collections.abc import Iterable

import webdataset
from torch.utils.data import DataLoader

from benchmarks.job import Job
from benchmarks.tools.collate import Batch, make_collate_fn

PRELOAD = ("torchvision.transforms.v2",)
BUFFER_BATCHES = 20


def convert(job: Job) -> None:
    os.makedirs(job.path)
    for shard in job.shards:
        os.link(shard, f"{job.path}/{os.path.basename(shard)}")


def iter_batches(job: Job) -> Iterable[Batch]:
    size = job.workload.batch_size
    samples = webdataset.WebDataset(job.shards, shardshuffle=len(job.shards), seed=0).shuffle(
        BUFFER_BATCHES * size
    )
    return DataLoader(
        samples.map_dict(cls=int), size, num_workers=job.workers, collate_fn=make_collate_fn(job)
    )
