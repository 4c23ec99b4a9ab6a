"""The workloads that load: one rank of a large job, a job's scan, and a large mixture."""

import multiprocessing
import os
import socket
from pathlib import Path
from typing import Any

import pyarrow.compute as pc
import torch.distributed as dist

from benchmarks.scale.prepared import BUDGET, FILTER, SPLIT
from shardmill.loaders import Mixture, Pack, StreamingDataLoader, StreamingDataset

WORLD_SIZE = 1024
BATCH_SIZE = 256
SCANNING_RANK_COUNT = 8


def open_dataset(url: str, **options: Any) -> StreamingDataset:
    """Return one rank's view of a dataset, without a cache."""
    ranks = {"rank": WORLD_SIZE // 2, "world_size": WORLD_SIZE}
    return StreamingDataset(url, version=1, shuffle=True, cache_size=0, **ranks, **options)


def open_mixture(url: str, directory: Path) -> Mixture:
    """Return a mixture of all datasets in `directory`, for one rank alone."""
    datasets = [StreamingDataset(f"{url}/{path.name}") for path in sorted(directory.iterdir())]
    return Mixture(datasets, shuffle=True, shuffle_buffer="64MiB", cache_size=0)


def start_epoch(dataset: StreamingDataset | Mixture) -> object:
    """Read the first batch, and return the iterator."""
    return start_loader(StreamingDataLoader(dataset, BATCH_SIZE))


def start_loader(loader: StreamingDataLoader) -> object:
    """Read the first batch, and return the iterator."""
    batches = iter(loader)
    next(batches)
    return batches


def read_first_batch(url: str, directory: Path) -> object:
    return start_epoch(open_dataset(url))


def read_first_packed_batch(url: str, directory: Path) -> object:
    return start_epoch(open_dataset(url, pack=Pack("tokens", 64)))


def read_first_filtered_batch(url: str, directory: Path) -> object:
    return start_epoch(open_dataset(url, filter=FILTER))


def read_first_split_batch(url: str, directory: Path) -> object:
    return start_epoch(open_dataset(url, split=SPLIT))


def read_first_budget_batch(url: str, directory: Path) -> object:
    return start_loader(StreamingDataLoader(open_dataset(url), budget=BUDGET))


def read_first_mixture_batch(url: str, directory: Path) -> object:
    return start_epoch(open_mixture(url, directory))


def read_mixture_epoch(url: str, directory: Path) -> object:
    return sum(1 for _ in StreamingDataLoader(open_mixture(url, directory), BATCH_SIZE))


def count_filtered_rows(url: str, directory: Path) -> object:
    return len(open_dataset(url, filter=FILTER))


def count_filtered_rows_on_ranks(url: str, directory: Path) -> object:
    """Count in rank processes that share a store, as they do under torchrun."""
    listener = socket.create_server(("127.0.0.1", 0))  # A TCPStore would bind every interface.
    address, port = listener.getsockname()

    def run_rank(rank: int) -> None:
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR=address, MASTER_PORT=str(port))
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(SCANNING_RANK_COUNT))
        len(StreamingDataset(url, version=1, filter=FILTER, cache_size=0))

    context = multiprocessing.get_context("fork")  # The ranks share the imports.
    processes = [context.Process(target=run_rank, args=(rank,)) for rank in range(SCANNING_RANK_COUNT)]
    for process in processes:
        process.start()
    store = dist.TCPStore(  # type: ignore[attr-defined]
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for process in processes:
        process.join()
    exit_codes = [process.exitcode for process in processes]
    if any(exit_codes):
        raise RuntimeError(f"The ranks exited with the codes {exit_codes}.")
    return store


def read_epoch(url: str, directory: Path) -> object:
    return sum(1 for _ in StreamingDataLoader(open_dataset(url, columns=["id"]), BATCH_SIZE))


def count_excluded_rows(url: str, directory: Path) -> object:
    return len(open_dataset(url, filter=pc.field("score") > 1))
