"""litdata: `optimize` into 64 MB chunks, read by its own loader on processes or threads."""

import os
from collections.abc import Iterable, Iterator

import litdata
import numpy as np
import torch
from litdata.streaming import downloader

from benchmarks.job import SEQ_LEN, Job
from benchmarks.shards import Row, read_rows
from benchmarks.tools.collate import Batch, make_collate_fn

PRELOAD = ("boto3", "obstore", "torchvision.transforms.v2")
PRE_DOWNLOAD = 4

# Its fast S3 client refuses plain HTTP, and has no public setting for that.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def convert(job: Job) -> None:
    if job.workload_name == "documents":
        layout = {
            "fn": _iter_token_arrays,
            "item_loader": litdata.TokensLoader(),
            "chunk_size": SEQ_LEN * 8192,
        }
    else:
        layout = {"fn": _iter_rows, "chunk_bytes": "64MB"}
    # Forked workers skip the imports that its default, spawned ones, repeat.
    processes = {"num_workers": os.cpu_count(), "start_method": "fork"}
    litdata.optimize(inputs=job.shards, output_dir=job.path, verbose=False, **layout, **processes)


def _iter_rows(path: str) -> Iterator[Row]:
    yield from read_rows(path)


def _iter_token_arrays(path: str) -> Iterator[np.ndarray]:
    for row in read_rows(path):
        yield row["tokens"]


def iter_batches(job: Job) -> Iterable[Batch]:
    settings = {"item_loader": litdata.TokensLoader(SEQ_LEN)} if job.feature == "packed" else {}
    if job.endpoint:
        remote = {"storage_options": {"endpoint_url": job.endpoint}, "max_pre_download": PRE_DOWNLOAD}
        settings |= {"cache_dir": job.scratch, **remote}
    return litdata.StreamingDataLoader(
        litdata.StreamingDataset(job.path, shuffle=True, **settings),
        batch_size=job.workload.batch_size,
        num_workers=job.workers,
        backend=job.options.get("backend", "process"),
        collate_fn=_stack_tokens if job.feature == "packed" else make_collate_fn(job),
    )


def _stack_tokens(sequences: list[np.ndarray]) -> Batch:
    return {"tokens": torch.from_numpy(np.array(sequences, np.int64))}
