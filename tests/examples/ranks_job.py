"""One of two ranks, in cases where they could disagree about the rows. It writes each case's result.

In most cases, a version is committed between the two ranks' constructions of a dataset. Each such case has
its own dataset, with the ids 0 to 99 in version 1 and 100 more in version 2.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from shardmill import ShardmillError
from shardmill.loaders import StreamingDataLoader, StreamingDataset
from tests.support.datasets import publish_tables
from tests.support.servers import wait_until

DIRECTORY = Path(sys.argv[1])
STATIC_DATASET = DIRECTORY / "static"
RANK = int(os.environ["RANK"])

make_streaming_loader = partial(StreamingDataLoader, batch_size=8)
make_torch_loader = partial(DataLoader, batch_size=8)


def open_across_commit(case, **options):
    """Open version 1 on rank 0, and version 2 on rank 1. A file synchronizes them, so no group is needed."""
    path = DIRECTORY / case
    commit_marker = DIRECTORY / f"{case}.committed"
    if RANK == 1:
        wait_until(commit_marker.exists, "version 2")
    else:
        publish_tables(path, {"id": range(100)})
    dataset = StreamingDataset(path, shuffle=True, **options)
    if RANK == 0:
        publish_tables(path, {"id": range(100, 200)})
        commit_marker.touch()
    return dataset


def read_batches(loader):
    """Return the ids of each batch, or the error's message."""
    try:
        return [batch["id"].tolist() for batch in loader]
    except ShardmillError as error:
        return str(error)


def run_cases_without_group(results):
    results["no group"] = read_batches(make_streaming_loader(open_across_commit("no group")))
    for case, seed in (("one seed, no group", 7), ("different seeds, no group", RANK + 1)):
        dataset = StreamingDataset(STATIC_DATASET, shuffle=True, seed=seed, version=1)
        results[case] = read_batches(make_streaming_loader(dataset))


def run_cases_around_group_creation(results):
    early_dataset = open_across_commit("before the group")
    forked_dataset = open_across_commit("forked workers", batch_size=8)
    dist.init_process_group("gloo")
    results["before the group"] = read_batches(make_streaming_loader(early_dataset))
    forked_loader = make_torch_loader(forked_dataset, num_workers=2, multiprocessing_context="fork")
    results["forked workers"] = read_batches(forked_loader)
    results["in the group"] = read_batches(make_streaming_loader(open_across_commit("in the group")))


def run_single_rank_cases(results):
    path = DIRECTORY / "after indexing"
    if RANK == 0:
        publish_tables(path, {"id": range(100)})
        results["alone"] = read_batches(make_streaming_loader(StreamingDataset(path, rank=0, world_size=1)))
        results["indexed row"] = StreamingDataset(path)[7]
        publish_tables(path, {"id": range(100, 200)})
    dist.barrier()  # Rank 1 has only waited here.
    results["after indexing"] = read_batches(make_streaming_loader(StreamingDataset(path, shuffle=True)))

    loader_factories = {
        "streaming": make_streaming_loader,
        "torch": make_torch_loader,
        "workers": partial(make_torch_loader, num_workers=2),
    }
    for loader_type, make_loader in loader_factories.items():
        loader = make_loader(StreamingDataset(STATIC_DATASET, shuffle=True))
        if RANK == 0:
            list(loader)
        dist.barrier()
        results[f"after a pass alone, {loader_type}"] = read_batches(loader)


def run_seed_cases(results):
    path = STATIC_DATASET
    results["different seeds"] = read_batches(
        make_streaming_loader(StreamingDataset(path, shuffle=True, seed=RANK))
    )
    # Here the ranks also construct the dataset on different lines.
    if RANK == 0:
        batches = read_batches(make_streaming_loader(StreamingDataset(path, shuffle=True, seed=1)))
    else:
        batches = read_batches(make_streaming_loader(StreamingDataset(path, shuffle=True, seed=2)))
    results["seeds in branches"] = batches
    dist.barrier()
    results["seeds in workers"] = read_batches(
        make_torch_loader(StreamingDataset(path, shuffle=True, seed=RANK), num_workers=1)
    )


def run_growing_dataset_case(results):
    path = DIRECTORY / "growing"
    batch_counts = []
    for version in (1, 2):  # No collective advances the clock here.
        if RANK == 0:
            publish_tables(path, {"id": range(10)})
        wait_until((path / f"versions/{version:010}.json").exists, f"version {version}")
        batch_counts.append(len(read_batches(make_streaming_loader(StreamingDataset(path), batch_size=5))))
    results["versions in a loop"] = batch_counts


def run_accelerate_cases(results):
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    for worker_count in (0, 1):
        loader = make_torch_loader(StreamingDataset(STATIC_DATASET, batch_size=8), num_workers=worker_count)
        results[f"prepared with {worker_count} workers"] = read_batches(accelerator.prepare(loader))
    loader = make_streaming_loader(StreamingDataset(STATIC_DATASET))
    results["streaming loader prepared"] = read_batches(accelerator.prepare(loader))


def main():
    results = {}
    run_cases_without_group(results)
    run_cases_around_group_creation(results)
    run_single_rank_cases(results)
    run_seed_cases(results)
    dist.barrier()
    run_growing_dataset_case(results)
    dist.barrier()
    run_accelerate_cases(results)
    (DIRECTORY / f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
